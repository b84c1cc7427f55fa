"""Any other OpenAI-compatible API, such as OpenAI's own or DeepSeek's, read through its top-k logprobs."""

from collections.abc import Callable
from typing import Any

from ...scale import Scale
from ..base import Analysis, Prompt, Reading
from .engine import Engine
from .images import chat_content
from .replies import Refused, Result, token_counts
from .top_k import REPLY_TOKENS, TOP_K, conversation, read_top_k, whole_analysis


class ChatApiEngine(Engine):
    _length_field = "max_tokens"

    def read(self, prompt: Prompt, scale: Scale) -> Reading:
        def parse(reply: Any) -> Reading:
            positions = [
                (each["token"], [(top["token"], top["logprob"]) for top in each["top_logprobs"]])
                for each in reply["choices"][0]["logprobs"]["content"]
            ]
            return read_top_k(positions, prompt, scale, self.served.max_error, **token_counts(reply.get("usage")))

        return self._chat(prompt, REPLY_TOKENS, {"logprobs": True, "top_logprobs": TOP_K, "seed": 0}, parse)

    def analyse(self, prompt: Prompt, max_tokens: int, seed: int) -> Analysis:
        def parse(reply: Any) -> Analysis:
            choice = reply["choices"][0]
            thoughts = choice["message"].get("reasoning_content") or choice["message"].get("reasoning")
            texts, cut_off = [thoughts, choice["message"].get("content")], choice["finish_reason"] == "length"
            return whole_analysis(texts, cut_off, **token_counts(reply.get("usage")))

        return self._chat(prompt, max_tokens, {"seed": seed}, parse)

    def _chat(self, prompt: Prompt, length: int, options: dict[str, Any], parse: Callable[[Any], Result]) -> Result:
        messages = [{"role": role, "content": chat_content(pieces)} for role, pieces in conversation(prompt)]
        # Some APIs report logprobs after the temperature and top-p, so both must leave the distribution alone.
        body = {"model": self.served.model, "messages": messages, "temperature": 1.0, "top_p": 1.0, **options}
        body |= self.served.extra_body
        field = self._length_field
        try:
            return self.pool.call("chat/completions", body | {field: length}, parse, prompt.group)
        except Refused as error:
            # OpenAI's newer models take only this name, and DeepSeek only the old one.
            if field != "max_tokens" or "max_completion_tokens" not in str(error):
                raise
            self._length_field = "max_completion_tokens"
            return self._chat(prompt, length, options, parse)
