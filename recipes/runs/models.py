"""Checks that a run's models, datasets and verifier can be had. Only small configuration files are downloaded."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import huggingface_hub as hub
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from llmv_rl import VerifierError
from llmv_rl.verifier import VerifierConfig

from .checks import Caution, Checks, Unchecked
from .machine import check_nvcc, gib

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
THIS_MACHINE = ("127.0.0.1", "localhost", "::1")
# A check should not wait as long for a server as training does.
SERVER_RETRIES = 2
SERVER_OPTIONS = '{"timeout": 20}'


class Model:
    """A model's folder or Hub id. The Hub is asked only if the model is not yet whole on this disk."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.to_download = 0
        self._stored_bytes: int | None = None

    def check(self) -> str:
        """Find the model's configuration and weights. The methods that need them are `Unchecked` until then."""
        with _explained(f"cannot load model {self.name!r}", self.name):
            if self._read("config.json") is None:
                raise ValueError("it has no config.json; give a Hub id or a model's folder")
            files, on_disk = self._files, self._files_on_disk()
            weights = self._weight_files(files)
            if not weights:
                raise ValueError(f"it has no {WEIGHT_FILES[0]}; give a checkpoint with its weights")
            if lacking := [file for file in weights if file not in files]:
                raise ValueError(f"it lacks {lacking[0]}; copy or download it again")
        self._stored_bytes = sum(files[file] for file in weights)
        self.to_download = sum(files[file] for file in weights if file not in on_disk)
        state = f"{gib(self.to_download)} of them to download" if self.to_download else "on this disk"
        return f"{self.name} has {gib(self._stored_bytes)} of weights, {state}"

    def check_tokenizer(self) -> str:
        with _explained(f"cannot load the tokenizer {self.name!r}", self.name):
            if self._read("tokenizer_config.json") is None:
                raise ValueError("it has no tokenizer_config.json")
        return f"{self.name} can be read"

    @property
    def stored_bytes(self) -> int:
        if self._stored_bytes is None:
            raise Unchecked(f"it needs the files of {self.name}")
        return self._stored_bytes

    def loaded_bytes(self, dtype: torch.dtype) -> float:
        """Return the size of the weights once they are loaded as `dtype`."""
        if "quantization_config" in self.config:
            return self.stored_bytes
        named = self.config.get("dtype") or self.config.get("torch_dtype") or self.text_config.dtype
        stored_dtype = getattr(torch, str(named).removeprefix("torch."), torch.float32)
        return self.stored_bytes * dtype.itemsize / stored_dtype.itemsize

    def read_json(self, file: str) -> dict[str, Any]:
        """Read one of the model's small files. One that it does not have is empty."""
        if self._stored_bytes is None:
            raise Unchecked(f"it needs the files of {self.name}")
        with _explained(f"cannot read {file} of {self.name!r}", self.name):
            return json.loads(self._read(file) or "{}")

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json("config.json")

    @cached_property
    def text_config(self) -> Any:
        """The transformers configuration of its language model."""
        kind = self.config.get("model_type")
        if kind not in transformers.CONFIG_MAPPING:
            raise ValueError(
                f"transformers does not know {kind!r}, the model_type of {self.name}; choose another model"
            )
        return transformers.AutoConfig.from_pretrained(self._path("config.json")).get_text_config()

    @cached_property
    def chat_template(self) -> str:
        in_the_config = self.read_json("tokenizer_config.json").get("chat_template")
        return str(in_the_config or self._read("chat_template.jinja") or "")

    def _read(self, file: str) -> str | None:
        path = self._path(file)
        if path is None and file in self._files:
            path = Path(hub.hf_hub_download(self.name, file))  # This is also where a gated model is refused.
        return path.read_text(encoding="utf-8") if path else None

    def _path(self, file: str) -> Path | None:
        """Return where a file lies on this disk, in the model's folder or in the Hub's cache."""
        path = Path(self.name, file) if Path(self.name).is_dir() else hub.try_to_load_from_cache(self.name, file)
        return Path(path) if isinstance(path, str | Path) and Path(path).is_file() else None

    @cached_property
    def _files(self) -> dict[str, int]:
        """The size of each of the model's files."""
        on_disk = self._files_on_disk()
        weights = self._weight_files(on_disk)
        if Path(self.name).is_dir() or (weights and all(file in on_disk for file in weights)):
            return on_disk
        # Mirrors of the Hub serve this listing, but may give no sizes in `model_info`.
        listing = hub.HfApi().list_repo_tree(self.name)
        return {entry.path: entry.size for entry in listing if isinstance(entry, hub.RepoFile)}

    def _files_on_disk(self) -> dict[str, int]:
        config = self._path("config.json")
        return {path.name: path.stat().st_size for path in config.parent.iterdir() if path.is_file()} if config else {}

    def _weight_files(self, files: Mapping[str, int]) -> list[str]:
        """Name the files that transformers would load the weights from, if the model had these `files`."""
        for whole in WEIGHT_FILES:
            if whole in files:
                return [whole]
            if (index := f"{whole}.index.json") in files:
                return sorted(set(json.loads(self._read(index) or "")["weight_map"].values()))
        return []


def check_dataset(name: str) -> str:
    if isinstance(hub.try_to_load_from_cache(name, "README.md", repo_type="dataset"), str):
        return f"{name} has been downloaded before"
    with _explained(f"cannot load the dataset {name!r}", name):
        hub.HfApi().auth_check(name, repo_type="dataset")
    return f"{name} is on the Hub"


@contextmanager
def _explained(failure: str, name: str) -> Iterator[None]:
    """Turn the Hub client's errors into a `ValueError` that gives the cause and the fix."""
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


def local_model(config: VerifierConfig) -> Model | None:
    """Return the verifier's model, if this process will load its weights."""
    return Model(config.model) if config.runs_in_process else None


def verifier_checks(config: VerifierConfig, model: Model | None, frames: bool) -> Checks:
    """Return the checks of a verifier: of its `model` if it runs here, and otherwise of its server."""
    if model:
        return {"verifier": lambda: _check_local_verifier(model, frames)}
    return {"Gemini": lambda: _check_retirement(config.model), "server": lambda: _check_server(config, frames)}


def check_nvcc_for(config: VerifierConfig | None, generates_with_vllm: bool = False) -> str | None:
    """Look for nvcc if vLLM may run on this machine: for the policy, or for the verifier in process or served."""
    if config and config.engine in ("auto", "vllm") and urlsplit(config.url or "").hostname in THIS_MACHINE:
        return check_nvcc(for_a_server=True)
    if generates_with_vllm or (config and config.constructor == "from_vllm"):
        return check_nvcc(for_a_server=False)
    return None


def _check_local_verifier(model: Model, frames: bool) -> str:
    found = model.check()
    if frames and "vision_config" not in model.config:
        raise ValueError(f"{model.name} reads text only; score frames with a vision model such as Qwen3-VL")
    return found


def _check_server(config: VerifierConfig, frames: bool) -> str:
    impatient = replace(
        config,
        retries=min(config.retries or 0, SERVER_RETRIES),
        backend_options=config.backend_options or SERVER_OPTIONS,
        cache=None,
    )
    try:
        verifier = impatient.load()
        if frames:
            verifier.check_frames()
    except VerifierError as error:
        fix = "docs/served-judges.md shows how to serve a verifier, and --verifier-url '' uses no server"
        raise ValueError(f"{error}; {fix}") from None
    return f"{config.url or 'the API'} answers for {config.model}"


def _check_retirement(model: str) -> None:
    if model.startswith("gemini-2.5-flash"):
        raise Caution(
            f"{model} has been closed to new Vertex projects since 2026-10-20 and shuts down on 2027-03-31, "
            "and a paper-sized run may cost $5,000; serve an open model, or set --token-budget (docs/sweeps.md)"
        )
