"""A vLLM server, which gives the logprob of any token by its id."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from ...errors import VerifierError
from ...scale import Scale
from ...trajectory import Frame
from ..base import Analysis, Prompt, Reading, Refused
from ..template import AFTER, BEFORE, PINNED_DATE, TurnTemplate, merge_text, pin_dates
from .dispatch import locked_property
from .engine import PLAIN_SAMPLING, TokenizingEngine, chat_content, parse_version
from .pool import CONNECT_SECONDS
from .replies import Cost, Json, as_string, cut_prompt_error, ran_out_of_tokens, read_by_id, usage_cost

T = TypeVar("T")

OLDEST_VERSION = (0, 26, 0)

_BLANK_FRAME = Frame("blank", np.zeros((64, 64, 3), dtype=np.uint8))
_ENGINE_IN_METRICS = re.compile(r'^vllm:num_requests_running\{[^}]*?\bengine="(\d+)"', re.MULTILINE)


class VllmEngine(TokenizingEngine):
    """Text goes to the completions route as it is. Frames need the chat route, where vLLM applies the template."""

    stored_name = "VllmEngine"

    def tokenize(self, text: str) -> list[tuple[int, str]]:
        body = {"prompt": text, "add_special_tokens": False, "return_token_strs": True}
        return self._call("/tokenize", body, lambda reply: list(zip(reply["tokens"], reply["token_strs"], strict=True)))

    def render_marks(self) -> str:
        options = {"add_generation_prompt": True, "chat_template_kwargs": {"enable_thinking": False}}
        return self._render(BEFORE + AFTER, options)

    def find_ranks(self) -> None:
        # With --data-parallel-size, vLLM would share a group's prompts out by load, and compute its prefixes on each.
        for replica in self.pool.replicas:
            with suppress(VerifierError):  # Metrics may be off, or hidden by a gateway.
                metrics = replica.send("/metrics", None, timeout=CONNECT_SECONDS).text
                ranks = {int(rank) for rank in _ENGINE_IN_METRICS.findall(metrics)}
                if ranks and ranks == set(range(len(ranks))):
                    replica.ranks = len(ranks)

    def check_scale(self, scale: Scale) -> None:
        for version in self._versions:
            number = parse_version(version)
            if number is not None and number < OLDEST_VERSION:
                oldest = ".".join(map(str, OLDEST_VERSION[:2]))
                raise Refused(f"vLLM {version} has no logprob_token_ids, which needs version {oldest} or later")
        super().check_scale(scale)

    def check_frames(self) -> None:
        rendered = self._marked_turn_with_a_frame
        if pin_dates(rendered) != rendered:
            raise ValueError(
                "this model's chat template holds today's date, so on vLLM its frames' scores would change at "
                f"midnight; serve it with a --chat-template that says {PINNED_DATE:%d %B %Y}, or use Verifier.from_vllm"
            )
        template = TurnTemplate.from_rendered(rendered)
        if template.opening != self.template.opening or not template.image_placeholder.strip():
            raise ValueError("the server moves images out of their place in the text; add --interleave-mm-strings")

    def read(self, prompt: Prompt, scale: Scale) -> Reading:
        score_ids = self.score_ids(scale)
        wanted = [token for spellings in score_ids for token in spellings]
        options: dict[str, Json] = {"max_tokens": 1, "logprob_token_ids": wanted, "return_tokens_as_token_ids": True}
        if prompt.frames:
            self._check_ending(prompt)
            options |= {"logprobs": True, "top_logprobs": len(wanted)}
        else:
            options["logprobs"] = len(wanted)

        def parse(reply: Json) -> Reading:
            logprobs = reply["choices"][0]["logprobs"]
            if prompt.frames:
                by_name = {top["token"]: top["logprob"] for top in logprobs["content"][0]["top_logprobs"]}
            else:
                by_name = logprobs["top_logprobs"][0]
            by_id = {int(name.removeprefix("token_id:")): logprob for name, logprob in by_name.items()}
            return read_by_id(by_id, score_ids, scale, self.model.max_error, **self._cost(reply))

        return self._complete(prompt, options, parse)

    def analyse(self, prompt: Prompt, max_tokens: int, seed: int) -> Analysis:
        def parse(reply: Json) -> Analysis:
            choice = reply["choices"][0]
            if prompt.frames:
                # A reasoning parser may take all of it for thoughts, and leave the content null.
                text = "".join(choice["message"].get(field) or "" for field in ("reasoning", "content"))
            else:
                text = as_string(choice["text"])
            return Analysis(text, cut_off=ran_out_of_tokens(choice["finish_reason"]), **self._cost(reply))

        return self._complete(prompt, {"max_tokens": max_tokens, "seed": seed}, parse)

    def _complete(self, prompt: Prompt, options: dict[str, Json], parse: Callable[[Json], T]) -> T:
        body = {**PLAIN_SAMPLING, **self.model.extra_body, **options, "add_special_tokens": False}
        body.pop("truncate_prompt_tokens", None)  # Without it, the server refuses what it would have cut.
        if not prompt.frames:
            body["prompt"] = chat_content(self.pieces(prompt))
            return self._call("completions", body, parse, prompt.group)
        # The reply's start rides on the user's turn, since templates rewrite the think blocks of an assistant's.
        *question, ending = merge_text(prompt.parts, self.escape)
        content = chat_content([*question, f"{ending}{self.template.closing}{self.escape(prompt.prefill)}"])
        body["messages"] = [{"role": "user", "content": content}]
        return self._call("chat/completions", body | self._open_turn_options, parse, prompt.group)

    def _check_ending(self, prompt: Prompt) -> None:
        if not (self.template.closing + prompt.prefill)[-1:].isspace():
            return
        if not self._keeps_the_last_line_break:
            raise ValueError(
                "this model's chat template trims the line break before the score, so on vLLM its frames need "
                "style='paper' and scale='digits'; or serve it with SGLang, or use Verifier.from_vllm"
            )

    def _cost(self, reply: Json) -> Cost:
        cost = usage_cost(reply)
        if cost["prompt_tokens"] >= self.context:
            raise cut_prompt_error(cost["prompt_tokens"])
        return cost

    @locked_property
    def _versions(self) -> list[str]:
        return list(self.pool.survey("/version", lambda reply: as_string(reply["version"])).values())

    @locked_property
    def _open_turn_options(self) -> dict[str, Json]:
        """The fields with which the server leaves the user's turn open. Llama's template takes the date as one."""
        arguments: dict[str, Json] = {"enable_thinking": False}
        if self.pins_the_date:
            arguments["date_string"] = PINNED_DATE.strftime("%d %b %Y")
        return {"add_generation_prompt": False, "continue_final_message": True, "chat_template_kwargs": arguments}

    @locked_property
    def _marked_turn_with_a_frame(self) -> str:
        try:
            return self._render(chat_content([BEFORE, _BLANK_FRAME, f"{AFTER}\n"]), self._open_turn_options)
        except Refused as error:
            raise ValueError(f"{self.model.name} takes no frames: {error}") from None

    @locked_property
    def _keeps_the_last_line_break(self) -> bool:
        self.check_frames()
        return self._marked_turn_with_a_frame.endswith("\n")

    def _render(self, content: Json, options: dict[str, Json]) -> str:
        body = {"messages": [{"role": "user", "content": content}], "add_special_tokens": False, **options}
        tokens = self._call("/tokenize", body, lambda reply: reply["tokens"])
        return self._call("/detokenize", {"tokens": tokens}, lambda reply: as_string(reply["prompt"]))

    def _call(self, route: str, body: dict[str, Json], parse: Callable[[Json], T], group: int = 0) -> T:
        return self.pool.call(route, {"model": self.model.name, **body}, parse, group)
