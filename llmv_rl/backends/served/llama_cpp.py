"""A llama.cpp server. It cannot be asked for tokens by id, but a bias lifts them all into view in proportion."""

import math
import re
from collections.abc import Callable
from typing import TypeVar

from ...scale import Scale
from ...text import token_breaker
from ..base import Analysis, Prompt, Reading
from ..template import AFTER, BEFORE
from .dispatch import locked_property
from .engine import TokenizingEngine, png_base64
from .replies import (
    Cost,
    Json,
    as_string,
    cut_prompt_error,
    probabilities,
    ran_out_of_tokens,
    sum_spellings,
    token_cost,
)

T = TypeVar("T")

_BIAS = 50.0
_FIELDS = ["model", "content", "stop_type", "truncated", "completion_probabilities", "tokens_evaluated", "timings"]
_PLAIN_SAMPLING = {"samplers": ["temperature"], "temperature": 1.0, "mirostat": 0, "dynatemp_range": 0.0}


class LlamaCppEngine(TokenizingEngine):
    """A score takes two requests: one for the scores' shares, and one for how much probability they hold together."""

    stored_name = "LlamaCppEngine"

    @property
    def concurrency(self) -> int:
        # More requests than slots would push each other's prefixes out.
        return self._properties["total_slots"]

    @property
    def context(self) -> float:
        return self._properties.get("default_generation_settings", {}).get("n_ctx") or math.inf

    @property
    def pins_the_date(self) -> bool:
        template = self._properties.get("chat_template")
        if template and not re.search("strftime_now|date_string|datetime", template):
            return False
        return super().pins_the_date

    def weights(self) -> dict[str, Json]:
        # Under an alias, two fine-tunes of one model have the same card.
        return self.pool.survey("/props", lambda reply: reply.get("model_path"))

    def tokenize(self, text: str) -> list[tuple[int, str]]:
        def parse(reply: Json) -> list[tuple[int, str]]:
            return [(token["id"], str(token["piece"])) for token in reply["tokens"]]

        return self.pool.call("/tokenize", {"content": text, "add_special": False, "with_pieces": True}, parse)

    def render_marks(self) -> str:
        messages = [{"role": "user", "content": BEFORE + AFTER}]
        body = {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
        return self.pool.call("/apply-template", body, lambda reply: as_string(reply["prompt"]))

    def check_frames(self) -> None:
        if not self._properties.get("modalities", {}).get("vision"):
            raise ValueError(f"{self.model.name} reads text only; serve a vision model with its --mmproj")

    def read(self, prompt: Prompt, scale: Scale) -> Reading:
        score_ids = self.score_ids(scale)
        wanted = [token for spellings in score_ids for token in spellings]

        def parse_shares(reply: Json) -> tuple[dict[int, float], Cost]:
            shown = {top["id"]: top["prob"] for top in reply["completion_probabilities"][0]["top_probs"]}
            shares = {token: shown.get(token, 0.0) for token in wanted}  # Those that round to 0 are left out.
            if min(shares.values()) < 0 or not math.isclose(sum(shares.values()), 1, abs_tol=1e-3):
                raise ValueError("the bias on the score tokens was not honoured")
            return shares, _cost(reply)

        def parse_mass(reply: Json) -> tuple[float, Cost]:
            # The likeliest score's logprob comes without the bias, and its share of the scale is known.
            likeliest = reply["completion_probabilities"][0]
            [probability] = probabilities([likeliest["logprob"]])
            return min(1.0, probability / shares[likeliest["id"]]), _cost(reply)

        biased = {"n_predict": 1, "logit_bias": [[token, _BIAS] for token in wanted]}
        for_shares = biased | {"n_probs": len(wanted), "post_sampling_probs": True}
        shares, cost = self._complete(prompt, for_shares, parse_shares)
        mass, second_cost = self._complete(prompt, biased | {"n_probs": 1, "temperature": 0.0}, parse_mass)
        cost["computed_tokens"] = min(cost["prompt_tokens"], cost["computed_tokens"] + second_cost["computed_tokens"])
        return Reading(sum_spellings(shares, score_ids), mass, **cost)

    def analyse(self, prompt: Prompt, max_tokens: int, seed: int) -> Analysis:
        def parse(reply: Json) -> Analysis:
            if reply["stop_type"] == "none":
                raise ValueError("the server broke the reply off")
            return Analysis(as_string(reply["content"]), cut_off=ran_out_of_tokens(reply["stop_type"]), **_cost(reply))

        return self._complete(prompt, {"n_predict": max_tokens, "seed": seed}, parse)

    def _complete(self, prompt: Prompt, options: dict[str, Json], parse: Callable[[Json], T]) -> T:
        def parse_checked(reply: Json) -> T:
            # The server ignores the model's name in a request, and may have been restarted with another.
            if reply["model"] != self.model.card.get("id", reply["model"]):
                raise ValueError(f"the server now runs {reply['model']!r}")
            if reply["truncated"]:
                raise cut_prompt_error(int(reply["tokens_evaluated"]))
            return parse(reply)

        body = {
            "model": self.model.name,
            "prompt": self._prompt_field(prompt),
            "cache_prompt": True,
            "response_fields": _FIELDS,
            **_PLAIN_SAMPLING,
            **self.model.extra_body,
            **options,
        }
        return self.pool.call("/completion", body, parse_checked, prompt.group)

    def _prompt_field(self, prompt: Prompt) -> Json:
        marker = self._properties.get("media_marker", "<__media__>")
        break_markers = token_breaker([marker])
        text = "".join(break_markers(piece) if isinstance(piece, str) else marker for piece in self.pieces(prompt))
        if not prompt.frames:
            return text
        self.check_frames()
        return {"prompt_string": text, "multimodal_data": [png_base64(frame) for frame in prompt.frames]}

    @locked_property
    def _properties(self) -> dict[str, Json]:
        return self.pool.call("/props", None, lambda reply: reply | {"total_slots": int(reply["total_slots"])})


def _cost(reply: Json) -> Cost:
    return token_cost(reply["tokens_evaluated"], reply["timings"]["cache_n"], reply["timings"]["predicted_n"])
