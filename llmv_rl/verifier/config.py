"""A verifier described by plain values, as `llmv` and the recipes take them from flags."""

import json
import os
from dataclasses import dataclass
from typing import Any

from ..backends.base import Analyst
from ..backends.served import ENGINES as SERVER_ENGINES
from ..backends.served.keys import checked_url, keys_in, server_urls
from ..errors import check_choice
from ..flags import REQUIRED, default_of, option
from ..scale import SCALES
from .prompts import STYLES
from .schedules import AGGREGATIONS, SCHEDULES, TournamentRules
from .verifier import ANALYSES, Verifier
from .views import VIEWS

ENGINES = (*SERVER_ENGINES, "gemini")


def _argument(name: str, help: str, /, **details: Any) -> Any:
    """A field for an argument of `Verifier`, with that argument's default."""
    return option(default_of(Verifier, name), help, **details)


@dataclass(frozen=True)
class VerifierConfig:
    """Which model judges, how it is asked, and where it runs. A wrong value raises `ValueError` at once.

    >>> config = VerifierConfig("Qwen/Qwen3-8B", criteria="code", url="http://127.0.0.1:8000")
    >>> config.constructor
    'from_server'

    `config.load()` then gives the `Verifier`.
    """

    model: str = option(
        REQUIRED,
        "the judge: a Hub id, a folder, or the name of a served or Gemini model",
        name="verifier",
        aliases=["model"],
        section="the verifier",
    )
    criteria: str | None = _argument("criteria", "a built-in name or a Markdown file; by default one general question")
    style: str = _argument("style", "how the judge is asked", choices=STYLES)
    scale: str | None = _argument("scale", "the score tokens; by default the style's", choices=SCALES)
    view: str | None = _argument("view", "how much of a completion the judge reads", choices=VIEWS)
    repeats: int = _argument("repeats", "the paper's K; odd repeats swap a pair's slots", minimum=1)
    reasoning_tokens: int = _argument("reasoning_tokens", "the longest chain of thought before a score", minimum=0)
    analysis: str = _argument("analysis", "a chain of thought for each criterion, or one for all", choices=ANALYSES)
    min_mass: float = _argument(
        "min_mass", "a score with less probability on the scale is unreadable", minimum=0, maximum=1
    )
    max_frames: int = _argument("max_frames", "the most steps of frames that one prompt shows", minimum=2)
    seed: int = _argument("seed", "seeds the chains of thought", minimum=0)
    cache: str | None = _argument("cache", "an SQLite file of scores, which runs may share", name="score_cache")

    url: str | None = option(
        None,
        "a server that has the model, or several replicas with commas between them",
        name="verifier_url",
        aliases=["base_url"],
        section="where the verifier runs; a server's key goes in LLMV_API_KEY",
    )
    engine: str = option(
        "auto", "vllm with no address runs in this process", choices=ENGINES, name="verifier_engine", aliases=["engine"]
    )
    backend_options: str | None = option(None, """more arguments for the backend, as JSON: '{"timeout": 300}'""")
    retries: int | None = option(None, "of a failed request; 40 wait about four minutes", minimum=0)
    max_prompt_tokens: int | None = option(None, "the judge's prompts are shortened to this", minimum=1)
    device: str | None = option(None, "of a judge in this process", name="verifier_device", aliases=["device"])
    dtype: str | None = option(
        None, "by default bfloat16 on a GPU and float32 on a CPU", name="verifier_dtype", aliases=["dtype"]
    )
    analyst: str | None = option(None, "another model to write the chains of thought: Gemini, or one at --analyst-url")
    analyst_url: str | None = option(None, "the analyst's server")
    analyst_options: str | None = option(None, "more arguments for the analyst's backend, as JSON")

    def __post_init__(self) -> None:
        check_choice("the engine", self.engine, ENGINES)
        self.backend_arguments()
        _read_options(self.analyst_options, "analyst options", "LLMV_ANALYST_API_KEY")
        if (self.analyst_url or self.analyst_options) and not self.analyst:
            raise ValueError("--analyst-url or --analyst-options needs --analyst")
        if self.analyst and self._analyst_config().runs_in_process:
            raise ValueError("--analyst must name a Gemini model, or one that the server at --analyst-url has")
        if self.analyst and not self.reasoning_tokens:
            raise ValueError("--analyst needs --reasoning-tokens, the longest chain of thought that it may write")
        if self.analysis == "shared" and not self.reasoning_tokens:
            raise ValueError("--analysis shared needs --reasoning-tokens, the longest that it may be")

    def load(self) -> Verifier:
        """Build the verifier."""
        return getattr(Verifier, self.constructor)(**self.backend_arguments() | self.verifier_arguments())

    @property
    def constructor(self) -> str:
        """The name of the method of `Verifier` that builds it."""
        is_named_gemini = self.model.startswith("gemini-") and not (self.url or os.path.exists(self.model))
        if self.engine == "gemini" or (self.engine == "auto" and is_named_gemini):
            return "from_gemini"
        if self.url:
            return "from_server"
        if self.engine == "auto":
            return "from_pretrained"
        if self.engine == "vllm":
            return "from_vllm"
        raise ValueError(f"the engine {self.engine} is a server, so its address is needed too")

    @property
    def runs_in_process(self) -> bool:
        return self.constructor in ("from_pretrained", "from_vllm")

    def backend_arguments(self) -> dict[str, Any]:
        """The constructor's arguments that say which model runs where. Those that are unset are left out."""
        arguments: dict[str, Any] = {"model": self.model, "max_prompt_tokens": self.max_prompt_tokens}
        if self.constructor == "from_gemini":
            if self.max_prompt_tokens:
                raise ValueError("Gemini's prompts cannot be shortened, as its tokenizer is not public")
            arguments |= {"base_url": self.url and checked_url(self.url), "retries": self.retries}
        elif self.url:
            arguments |= {"base_url": ",".join(server_urls(self.url)), "engine": self.engine, "retries": self.retries}
        elif self.constructor == "from_pretrained":
            arguments |= {"device": self.device, "dtype": self.dtype}
        arguments = {name: value for name, value in arguments.items() if value not in (None, "", "auto")}
        return arguments | _read_options(self.backend_options, "backend options", "LLMV_API_KEY")

    def verifier_arguments(self) -> dict[str, Any]:
        """The arguments that say how the judge is asked, as `Verifier` and `Verifier.asking` take them."""
        return {
            "criteria": self.criteria,
            "style": self.style,
            "scale": self.scale,
            "view": self.view,
            "repeats": self.repeats,
            "reasoning_tokens": self.reasoning_tokens,
            "analysis": self.analysis,
            "min_mass": self.min_mass,
            "max_frames": self.max_frames,
            "seed": self.seed,
            "cache": self.cache,
            "analyst": self.load_analyst(),
        }

    def load_analyst(self) -> Analyst | None:
        """The backend that writes the chains of thought, if it is not the judge's. It is not connected yet."""
        if not self.analyst:
            return None
        config = self._analyst_config()
        try:
            if config.constructor == "from_gemini":
                from ..backends.served.gemini import GeminiBackend

                return GeminiBackend(**config.backend_arguments())
            from ..backends.served.server import ServerBackend

            # The two stages are often with two providers, and neither may be sent the other's key.
            arguments = config.backend_arguments()
            arguments.setdefault("key_variables", ["LLMV_ANALYST_API_KEY"])
            return ServerBackend(**arguments)
        except TypeError as error:
            raise ValueError(f"--analyst-options: {error}") from None

    def referee_config(self, model: str | None, url: str | None) -> "VerifierConfig | None":
        """Describe a referee for this judge, if `model` names one. It has the same criteria, and the default style."""
        if model is None:
            if url:
                raise ValueError("--referee-url needs --referee, the model's name there")
            return None
        shared = {
            name: getattr(self, name) for name in ("criteria", "max_frames", "min_mass", "device", "retries", "cache")
        }
        # The two are often with two providers, and neither may be sent the other's key.
        options = None if url in (None, self.url) else json.dumps({"key_variables": ["LLMV_REFEREE_API_KEY"]})
        return VerifierConfig(model, url=url, backend_options=options, **shared)

    def _analyst_config(self) -> "VerifierConfig":
        return VerifierConfig(
            self.analyst or "", url=self.analyst_url, backend_options=self.analyst_options, retries=self.retries
        )


@dataclass(frozen=True)
class TournamentConfig:
    """A tournament's settings, as `RewardModel` and `Verifier.rank` take them. `None` leaves one to the library."""

    schedule: str | None = option(
        None,
        "who meets whom; by default seeded, or pivot with --pivots or --aggregation",
        choices=SCHEDULES,
        section="tournaments",
    )
    pivots: int | None = option(None, "k, of the pivot schedule", minimum=1)
    aggregation: str | None = option(None, "wins is the paper's w/c", choices=AGGREGATIONS)
    budget: float | None = option(None, "comparisons for each candidate, in the seeded and v1 schedules", minimum=0)

    def __post_init__(self) -> None:
        self.rules()

    def rules(self, seed: int = 0) -> TournamentRules:
        return TournamentRules.of(self.schedule, self.pivots, self.aggregation, self.budget, seed)


def _read_options(text: str | None, name: str, key_variable: str) -> dict[str, Any]:
    """Parse a flag's JSON object of arguments, and refuse one that holds a key."""
    try:
        options = json.loads(text or "{}")
        keys = keys_in(options)
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, dict):
        raise ValueError(f"""{name} must be a JSON object, such as '{{"timeout": 300}}'""")
    if "api_key" in options:
        raise ValueError(f"flags are logged and saved, so give the key in {key_variable} (Gemini: GOOGLE_API_KEY)")
    if keys:
        raise ValueError(
            f"flags are logged and saved, and {next(iter(keys))} in the {name} holds a key. Give it in {key_variable} "
            'or, if it has to be in extra_body, write "$NAME" there and put the key in the variable NAME'
        )
    return options
