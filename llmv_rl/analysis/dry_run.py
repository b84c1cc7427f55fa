"""What an audit would cost, found by running it on a stand-in that only counts."""

import math
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from ..backends.base import Analysis, Prompt, Reading
from ..backends.encoding import prompt_limit
from ..scale import Scale
from ..text import printable
from ..verifier import VerifierConfig
from .report import counted
from .statistics import Figures

CHARACTERS_A_TOKEN = 4
_SHOWN_CHARACTERS = 1500


class Ruler(NamedTuple):
    """How a judge's prompts are measured: `source` says by what, and `limit` is the most tokens that fit, if known."""

    count_tokens: Callable[[str], int]
    source: str
    limit: int | None


@dataclass
class Costs:
    """`longest_prompt` is measured before any shortening, and `too_long` counts the prompts past the limit."""

    prompts: int = 0
    analyses: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    frames: int = 0
    too_long: int = 0
    longest_prompt: int = 0


class CountingBackend:
    """A backend and analyst that adds to `costs`. Its scores are random, so a tournament takes a typical course."""

    def __init__(self, ruler: Ruler) -> None:
        self.costs = Costs()
        self.first_prompt = ""
        self._ruler = ruler
        self._random = random.Random(0)
        self._analysis_tokens = 0

    def read(self, prompts: Sequence[Prompt], scale: Scale) -> list[Reading]:
        self.costs.prompts += len(prompts)
        for prompt in prompts:
            self._count(prompt, self._analysis_tokens, output_tokens=1)
        return [Reading([self._random.random() for _ in scale.tokens], 1.0) for _ in prompts]

    def analyse(self, prompts: Sequence[Prompt], max_tokens: int, seeds: Sequence[int]) -> list[Analysis]:
        """Each is counted at its full length. Its text only keeps two repeats from being taken for one prompt."""
        self._analysis_tokens = max_tokens
        self.costs.analyses += len(prompts)
        for prompt in prompts:
            self._count(prompt, 0, output_tokens=max_tokens)
        return [Analysis(f"{seed:x}") for seed in seeds]

    def _count(self, prompt: Prompt, analysis_tokens: int, output_tokens: int) -> None:
        text = f"{prompt.text}\n{prompt.prefill}"
        self.first_prompt = self.first_prompt or text
        tokens = self._ruler.count_tokens(text) + analysis_tokens
        fitting = min(tokens, self._ruler.limit or tokens)
        self.costs.prompt_tokens += fitting
        self.costs.output_tokens += output_tokens
        self.costs.frames += len(prompt.frames)
        self.costs.too_long += fitting < tokens
        self.costs.longest_prompt = max(self.costs.longest_prompt, tokens)


def load_ruler(config: VerifierConfig) -> Ruler:
    """Read the judge's tokenizer and context length without its weights. A served judge is never contacted."""
    estimate = f"an estimate of {CHARACTERS_A_TOKEN} characters each"
    ruler = Ruler(lambda text: math.ceil(len(text) / CHARACTERS_A_TOKEN), estimate, config.max_prompt_tokens)
    if config.constructor == "from_gemini":
        return ruler
    import transformers

    # A served model's name need not be a Hub id, so its files are used only if they are here.
    where = {"local_files_only": not config.runs_in_process, "trust_remote_code": False}
    with suppress(OSError, ValueError):
        model_config = transformers.AutoConfig.from_pretrained(config.model, **where)
        ruler = ruler._replace(limit=prompt_limit(model_config, config.max_prompt_tokens))
    with suppress(OSError, ValueError):
        tokenizer = transformers.AutoTokenizer.from_pretrained(config.model, **where)
        if tokenizer.encode("one two", add_special_tokens=False):  # A folder with only a config gives an empty one.
            source = f"the tokenizer of {config.model}"
            ruler = Ruler(lambda text: len(tokenizer(text, verbose=False)["input_ids"]), source, ruler.limit)
    return ruler


def render_costs(report: Figures) -> str:
    first = report["settings"][0]["first_prompt"]
    if len(first) > _SHOWN_CHARACTERS:
        first = f"{first[: _SHOWN_CHARACTERS // 2]}\n[...]\n{first[-_SHOWN_CHARACTERS // 2 :]}"
    lines = ["The first prompt:", *(f"  | {printable(line)}" for line in first.splitlines()), ""]
    lines += [f"{printable(setting['name'])}: {_describe(setting)}" for setting in report["settings"]]
    if len(report["settings"]) > 1:
        lines.append(f"In all: {_describe(report)}")
    if report["referee"]:
        lines.append(f"The referee: {_describe(report['referee'])}")

    if report["too_long"]:
        fate = "shortened in the middle" if report["shortens"] else "refused, unless you give --max-prompt-tokens"
        lines.append(
            f"{counted(report['too_long'], 'prompt')} would be past the judge's context, which leaves "
            f"{report['prompt_limit']:,} tokens for a prompt, and would be {fate}."
        )
    elif report["prompt_limit"] is None:
        lines.append("The judge's context length is not known here, so compare it with the longest prompt.")
    lines.append(f"Nothing was scored. Tokens are by {report['counted_by']}, without the chat template or any cache.")
    if any(setting["mode"] == "tournament" for setting in report["settings"]):
        lines.append("A tournament's pairs depend on its scores, so its count is typical and not exact.")
    return "\n".join(lines)


def _describe(costs: Figures) -> str:
    analyses = f" and {costs['analyses']:,} analyses" if costs["analyses"] else ""
    frames = f", {counted(costs['frames'], 'frame')}" if costs["frames"] else ""
    return (
        f"{counted(costs['prompts'], 'prompt')}{analyses}, {costs['prompt_tokens']:,} prompt tokens (the longest "
        f"prompt has {costs['longest_prompt']:,}){frames}, and up to {costs['output_tokens']:,} output tokens"
    )
