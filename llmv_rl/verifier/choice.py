"""From what a command line says of a verifier to the constructor that builds it."""

import json
import os
from dataclasses import dataclass
from typing import Annotated, Any, Unpack

from ..backends.served import ENGINES as SERVER_ENGINES
from ..backends.served.keys import checked_url, keys_in, server_urls
from ..criteria import CriteriaSource
from ..errors import check_choice
from ..options import Setting, described
from .settings import VerifierSettings
from .verifier import Verifier

ENGINES = (*SERVER_ENGINES, "gemini")


@dataclass(frozen=True)
class Choice:
    """A model and where it runs. `options` is a JSON object of more arguments for its backend."""

    model: Annotated[str, Setting(None, "the verifier: a Hub id, a folder, or a served or Gemini model")]
    url: Annotated[str | None, Setting(None, "a server that has it, or several replicas with commas between")] = None
    engine: Annotated[str, Setting("auto", "vllm with no address runs in this process", choices=ENGINES)] = "auto"
    options: Annotated[str | None, Setting(None, """more arguments for the backend: '{"timeout": 300}'""")] = None
    retries: Annotated[int | None, Setting(None, "of a failed request; 40 wait about four minutes", int, 0)] = None
    max_prompt_tokens: Annotated[int | None, Setting(None, "the verifier's prompts are cut to this", int, 1)] = None
    device: Annotated[Any, Setting(None, "by default a GPU if there is one")] = None
    dtype: Annotated[Any, Setting(None, "by default bfloat16 on a GPU and float32 on a CPU")] = None
    analyst: Annotated[str | None, Setting(None, "writes the analyses: Gemini, or a model at --analyst-url")] = None
    analyst_url: Annotated[str | None, Setting(None, "the analyst's server")] = None
    analyst_options: Annotated[str | None, Setting(None, "more arguments for the analyst's backend, as JSON")] = None

    def __post_init__(self) -> None:
        self.call()
        if _options(self.analyst_options, "analyst options", "LLMV_ANALYST_API_KEY") and not self.analyst:
            raise ValueError("--analyst-options needs --analyst")

    def call(self) -> tuple[str, dict[str, Any]]:
        """The name of `Verifier`'s constructor, and its arguments that concern the backend."""
        check_choice("the engine", self.engine, ENGINES)
        named_gemini = self.model.startswith("gemini-") and not (self.url or os.path.exists(self.model))
        arguments: dict[str, Any] = {"model": self.model, "max_prompt_tokens": self.max_prompt_tokens}
        if self.engine == "gemini" or (self.engine == "auto" and named_gemini):
            if self.max_prompt_tokens:
                raise ValueError("Gemini's prompts cannot be shortened, as its tokenizer is not public")
            name, more = "from_gemini", {"base_url": self.url and checked_url(self.url)}
        elif self.url:
            name, more = "from_server", {"base_url": ",".join(server_urls(self.url)), "engine": self.engine}
        elif self.engine in ("auto", "vllm"):
            name = "from_pretrained" if self.engine == "auto" else "from_vllm"
            more = {"device": self.device, "dtype": self.dtype} if self.engine == "auto" else {}
        else:
            raise ValueError(f"the engine {self.engine} is a server, so its address is needed too")
        arguments |= more | ({"retries": self.retries} if name in ("from_gemini", "from_server") else {})
        given = {key: value for key, value in arguments.items() if value not in (None, "", "auto")}
        return name, given | _options(self.options, "backend options", "LLMV_API_KEY")

    def load(self, criteria: CriteriaSource, **settings: Unpack[VerifierSettings]) -> Verifier:
        name, arguments = self.call()
        return getattr(Verifier, name)(criteria=criteria, **{"analyst": self.load_analyst()} | arguments | settings)

    def load_analyst(self) -> Any:
        return analyst_of(self.analyst, self.analyst_url, self.retries, self.analyst_options)


def _options(text: str | None, name: str, key_variable: str) -> dict[str, Any]:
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


# What a command line can say of a verifier.
FLAGS = described(VerifierSettings) | described(Choice)


def analyst_of(model: str | None, url: str | None, retries: int | None, options: str | None = None) -> Any:
    if model is None and url is None:
        return None
    name, arguments = Choice(model, url, options=options, retries=retries).call() if model else ("", {})
    if name == "from_gemini":
        from ..backends.served.gemini import GeminiBackend

        return GeminiBackend(**arguments)
    if name != "from_server":
        raise ValueError("--analyst must name a Gemini model, or one that the server at --analyst-url has")
    from ..backends.served.server import ServerBackend

    # The two stages are often with two providers, and neither may be sent the other's key.
    arguments.setdefault("key_variables", ["LLMV_ANALYST_API_KEY"])
    return ServerBackend(**arguments)
