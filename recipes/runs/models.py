"""Whether a model or a dataset can be had, and how large it is, without downloading more than its small files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, RepositoryNotFoundError

from llmv_rl import VerifierError
from llmv_rl.verifier import VerifierConfig

from .checks import Caution, Checks, Unchecked
from .machine import gib

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
TIMEOUT = 10


class Model:
    """A folder or a Hub id. The Hub is asked only about what is not yet on this disk."""

    def __init__(self, name: str) -> None:
        self.name, self._is_folder = name, Path(name).is_dir()
        self._stored_bytes: int | None = None
        self.to_download = 0

    def check(self) -> str:
        with _explained(f"cannot load model {self.name!r}", self.name):
            if self._read("config.json") is None:
                raise ValueError("it has no config.json; give a Hub id or a model's folder")
            self._stored_bytes, self.to_download = self._weights()
        state = f"{gib(self.to_download)} of them to download" if self.to_download else "on this disk"
        return f"{self.name} has {gib(self._stored_bytes)} of weights, {state}"

    def check_tokenizer(self) -> str:
        with _explained(f"cannot load the tokenizer {self.name!r}", self.name):
            if self._read("tokenizer_config.json") is None:
                raise ValueError("it has no tokenizer_config.json")
        return f"{self.name} can be read"

    def read_json(self, file: str) -> dict[str, Any]:
        """One of the small files of a model that `check` has found."""
        self.stored_bytes  # noqa: B018
        with _explained(f"cannot read {file} of {self.name!r}", self.name):
            return json.loads(self._read(file) or "{}")

    @property
    def stored_bytes(self) -> int:
        if self._stored_bytes is None:
            raise Unchecked(f"it needs the files of {self.name}")
        return self._stored_bytes

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Its config.json."""
        return self.read_json("config.json")

    @cached_property
    def text_config(self) -> Any:
        if (kind := self.settings.get("model_type")) not in transformers.CONFIG_MAPPING:
            raise ValueError(
                f"transformers does not know {kind!r}, the model_type of {self.name}; choose another model"
            )
        return transformers.AutoConfig.from_pretrained(self._on_disk("config.json")).get_text_config()

    @cached_property
    def chat_template(self) -> str:
        older = self.read_json("tokenizer_config.json").get("chat_template")
        return str(older or self._read("chat_template.jinja") or "")

    def loaded_bytes(self, dtype: torch.dtype) -> float:
        if "quantization_config" in self.settings:
            return self.stored_bytes
        named = self.settings.get("dtype") or self.settings.get("torch_dtype") or self.text_config.dtype
        stored = getattr(torch, str(named).removeprefix("torch."), torch.float32)
        return self.stored_bytes * dtype.itemsize / stored.itemsize

    def _read(self, file: str) -> str | None:
        path = self._on_disk(file)
        if path is None and self._size_on_hub(file) is not None:
            path = Path(hub.hf_hub_download(self.name, file))
        return path.read_text(encoding="utf-8") if path else None

    def _weights(self) -> tuple[int, int]:
        """Their bytes, and those not yet here."""
        layouts = [file + index for file in WEIGHT_FILES for index in ("", ".index.json")]
        for file in sorted(layouts, key=lambda file: self._on_disk(file) is None):
            if file in WEIGHT_FILES:
                if path := self._on_disk(file):
                    return path.stat().st_size, 0
                if size := self._size_on_hub(file):
                    return size, size
            elif index := self._read(file):
                return self._shards(json.loads(index))
        raise ValueError(f"it has no {WEIGHT_FILES[0]}; give a checkpoint with its weights")

    def _shards(self, index: dict[str, Any]) -> tuple[int, int]:
        paths = {file: self._on_disk(file) for file in sorted(set(index["weight_map"].values()))}
        here = sum(path.stat().st_size for path in paths.values() if path)
        if not (absent := [file for file, path in paths.items() if path is None]):
            return here, 0
        sizes = {file: self._size_on_hub(file) for file in absent}
        if lacking := [file for file, size in sizes.items() if size is None]:
            raise ValueError(f"it lacks {lacking[0]}; copy or download it again")
        elsewhere = sum(filter(None, sizes.values()))
        return here + elsewhere, elsewhere

    def _on_disk(self, file: str) -> Path | None:
        path = Path(self.name, file) if self._is_folder else hub.try_to_load_from_cache(self.name, file)
        return Path(path) if isinstance(path, str | Path) and Path(path).is_file() else None

    def _size_on_hub(self, file: str) -> int | None:
        # The cache also remembers which files a model does not have.
        if self._is_folder or hub.try_to_load_from_cache(self.name, file) is hub._CACHED_NO_EXIST:
            return None
        try:
            return hub.get_hf_file_metadata(hub.hf_hub_url(self.name, file), timeout=TIMEOUT).size
        except RepositoryNotFoundError:
            raise
        except HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
            return None


def check_dataset(name: str) -> str:
    if isinstance(hub.try_to_load_from_cache(name, "README.md", repo_type="dataset"), str):
        return f"{name} has been downloaded before"
    with _explained(f"cannot load the dataset {name!r}", name):
        hub.HfApi().auth_check(name, repo_type="dataset")
    return f"{name} is on the Hub"


RETRIES = 2
PATIENCE = '{"timeout": 20}'


def local_model(config: VerifierConfig) -> Model | None:
    """The verifier's weights, if this process will load them."""
    return Model(config.model) if config.runs_in_process else None


def verifier_checks(config: VerifierConfig, model: Model | None, frames: bool) -> Checks:
    def check_weights() -> str:
        assert model is not None
        found = model.check()
        if frames and "vision_config" not in model.settings:
            raise ValueError(f"{model.name} reads text only; score frames with a vision model such as Qwen3-VL")
        return found

    def check_server() -> str:
        impatient = replace(
            config,
            retries=min(config.retries or 0, RETRIES),
            backend_options=config.backend_options or PATIENCE,
            cache=None,
        )
        try:
            verifier = impatient.load()
            if frames:
                verifier.check_frames()
        except VerifierError as error:
            fix = "docs/servers.md shows how to serve a verifier, and --verifier-url '' uses no server"
            raise ValueError(f"{error}; {fix}") from None
        return f"{config.url or 'the API'} answers for {config.model}"

    def check_availability() -> None:
        if config.model.startswith("gemini-2.5-flash"):
            raise Caution(
                f"{config.model} has been closed to new Vertex projects since 2026-10-20 and shuts down on 2027-03-31, "
                "and a paper-sized run may cost $5,000; serve an open model, or set --token-budget (docs/paper.md)"
            )

    return {"verifier": check_weights} if model else {"Gemini": check_availability, "server": check_server}


@contextmanager
def _explained(failure: str, name: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError:
        fix = f"accept the licence on the Hub's page for {name}, then run `hf auth login`"
        raise ValueError(f"{failure}: it is gated; {fix}") from None
    except (RepositoryNotFoundError, HFValidationError):
        fix = "check the name, or run `hf auth login` if it is private"
        raise ValueError(f"{failure}: it is neither on this disk nor on the Hub; {fix}") from None
    except ValueError as error:
        raise ValueError(f"{failure}: {error}") from None
    except Exception as error:  # The Hub client's network errors share no base class.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        fix = "check the network and HF_HUB_OFFLINE, or give a copy on this disk"
        raise ValueError(f"{failure}: the Hub did not give it ({cause}); {fix}") from None
