"""Where the in-process backend's model comes from: a name to load, or a model that is already in use."""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from ...errors import VerifierError, check_choice, needs_extra
from ..template import PINNED_DATE_SUFFIX, asks_for_the_date

_DTYPES = {
    **dict.fromkeys(["float32", "fp32", torch.float32], torch.float32),
    **dict.fromkeys(["bfloat16", "bf16", torch.bfloat16], torch.bfloat16),
    **dict.fromkeys(["float16", "fp16", torch.float16], torch.float16),
}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MODEL_FILES = (".json", ".jinja", ".safetensors", ".bin", ".model", ".txt")
_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_SAMPLES_A_FILE = 256
_SAMPLE_BYTES = 4096


class ModelFiles:
    """Names the weights behind a Hub id or a folder, since a name alone can outlive them."""

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def identity(self) -> str:
        """A Hub model's commit, or the size and date of each file in a folder. Score caches hold this very text."""
        return self._first_seen[0]

    @property
    def weights_version(self) -> str:
        """A digest of samples of a folder's weights. An archive or an image can give new ones the old size and date."""
        return self._first_seen[1]

    def check_unchanged(self) -> None:
        """Raise if the weights that are about to load are no longer those that were named."""
        if os.path.isdir(self._name) and self.weights_version != _sample_weights(Path(self._name)):
            raise VerifierError(f"the weights in {self._name} changed after this verifier was built; build it anew")

    @cached_property
    def _first_seen(self) -> tuple[str, str]:
        """Both are taken at once and then kept, so that they go on naming the loaded weights if the files change."""
        folder = Path(transformers.utils.cached_file(self._name, "config.json")).parent
        if not os.path.isdir(self._name):
            return f"{self._name}@{folder.name}", ""
        return ascii([_describe_file(path) for path in _files_in(folder, _MODEL_FILES)]), _sample_weights(folder)


class ModelSource:
    """A Hub id or a folder. Each piece loads on first use, and a pickle holds only the name."""

    def __init__(self, name: str, device: Any = None, dtype: Any = None) -> None:
        check_choice("dtype", dtype, [None, "auto", *_DTYPES])
        self._arguments = name, device, dtype
        self.name = name
        self.files = ModelFiles(name)
        self.device = _device(device)
        self.dtype = _DTYPES.get(dtype) or _default_dtype(self.device)

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelSource, self._arguments

    @cached_property
    def config(self) -> Any:
        return load_config(self.name)

    @cached_property
    def identity(self) -> str:
        suffix = PINNED_DATE_SUFFIX if asks_for_the_date(self.processor) else ""
        return f"{self.files.identity} {self.device.type} {self.dtype}{suffix}"

    @property
    def weights_version(self) -> str:
        return self.files.weights_version

    @cached_property
    def processor(self) -> Any:
        if not self._has_vision:
            return transformers.AutoTokenizer.from_pretrained(self.name)
        with needs_extra("vision"):
            import torchvision  # noqa: F401
        processor = transformers.AutoProcessor.from_pretrained(self.name)
        if hasattr(processor.image_processor, "do_image_splitting"):
            # Splitting would blow a small frame up to 17 tiles, at 17 times the cost and with no more detail.
            processor.image_processor.do_image_splitting = False
            processor.image_processor.size = dict(processor.image_processor.max_image_size)
        return processor

    @cached_property
    def model(self) -> Any:
        loader = transformers.AutoModelForImageTextToText if self._has_vision else transformers.AutoModelForCausalLM
        self.files.check_unchanged()
        model, report = loader.from_pretrained(
            self.name, dtype=self.dtype, device_map={"": self.device}, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{self.name} lacks {len(missing)} weights, such as {missing[0]}, which would be random")
        return model.eval().requires_grad_(False)

    @contextmanager
    def scoring(self) -> Iterator[None]:
        yield

    def weights_stamp(self) -> object:
        """Give a value that changes when the weights do. These are ours, so PyTorch's count of edits is enough."""
        return _edits(self.model.parameters())

    @property
    def _has_vision(self) -> bool:
        return hasattr(self.config, "vision_config")


class LoadedModel:
    """A model that its owner may be training. It scores in evaluation mode, with every PEFT adapter off."""

    identity = None
    weights_version = ""

    def __init__(self, model: Any, processor: Any) -> None:
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.config = self.model.config
        self.processor = processor
        self.name = self.config.name_or_path or type(self.model).__name__

    def weights_stamp(self) -> object:
        """Give a value that changes when the weights do, adapters aside.

        Trainers also write through `.data`, which PyTorch does not count, so this sums every row of every weight.
        """
        adapters = {id(weight) for weight in _adapter_weights(list(self.model.modules()))}
        weights = [weight for weight in self.model.parameters() if id(weight) not in adapters]
        as_integers = [weight.data.view(_INTEGERS[weight.itemsize]) for weight in weights if _is_in_memory(weight.data)]
        if not as_integers:
            return _edits(weights)
        device = as_integers[0].device
        row_sums = [bits.sum(-1, dtype=bits.dtype).flatten().to(device, torch.int32) for bits in as_integers]
        return _edits(weights), hashlib.blake2b(torch.cat(row_sums).cpu().numpy().data).digest()

    @contextmanager
    def scoring(self) -> Iterator[None]:
        # One walk, as this runs for every round of a tournament while the GPU waits.
        modules = list(self.model.modules())
        parameters = [each for module in modules for each in module._parameters.values() if each is not None]
        if any(hasattr(parameter, "ds_id") or hasattr(parameter, "placements") for parameter in parameters):
            raise ValueError("a sharded model (FSDP, ZeRO-3) cannot be the verifier; load one of its own")
        # Looked up on each use, since a trainer may add the adapters after the verifier is built.
        adapters = _enabled_adapters(modules)
        trainable = [(parameter, parameter.requires_grad) for parameter in parameters] if adapters else []
        training = [module for module in modules if module.training]
        for module in training:
            module.training = False
        for adapter in adapters:
            adapter.enable_adapters(False)
        try:
            yield
        finally:
            for adapter in adapters:
                adapter.enable_adapters(True)
            for module in training:
                module.training = True
            for parameter, requires_grad in trainable:
                parameter.requires_grad_(requires_grad)


def load_config(name: str) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ValueError(f"cannot load model {name!r} from a folder or the Hub: {cause}") from error


def _sample_weights(folder: Path) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for path in _files_in(folder, _WEIGHT_FILES):
        digest.update(ascii(_describe_file(path)).encode())
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_A_FILE)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_file() and path.suffix in suffixes)


def _describe_file(path: Path) -> tuple[str, int, int]:
    return path.name, path.stat().st_size, path.stat().st_mtime_ns


def _edits(weights: Iterable[torch.Tensor]) -> list[tuple[object, ...]]:
    return [(id(each), each.device, each.dtype, 0 if each.is_inference() else each._version) for each in weights]


def _is_in_memory(weight: torch.Tensor) -> bool:
    """Whether a weight can be read: it is neither offloaded nor wrapped by a quantiser."""
    return type(weight) is torch.Tensor and not weight.is_meta


def _adapter_weights(modules: list[Any]) -> Iterator[Any]:
    """Give the weights of PEFT's layers, which are off for scoring."""
    if "peft" in sys.modules:
        from peft.tuners.tuners_utils import BaseTunerLayer

        for layer in (each for each in modules if isinstance(each, BaseTunerLayer)):
            for name in layer.adapter_layer_names:
                yield from getattr(layer, name).parameters()


def _enabled_adapters(modules: list[Any]) -> list[Any]:
    if "peft" not in sys.modules:
        return []
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    kinds = BaseTunerLayer | AuxiliaryTrainingWrapper
    return [module for module in modules if isinstance(module, kinds) and not module.disable_adapters]


def _device(device: Any) -> torch.device:
    if device in (None, "auto"):
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must be like 'cpu', 'cuda' or 'cuda:1', not {device!r}") from error
    if device.type != "cuda":
        return device
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise ValueError(f"device {str(device)!r} was asked for, but this machine has {count} CUDA devices")
    if device.index is not None:
        return device
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % count)


def _default_dtype(device: torch.device) -> torch.dtype:
    fast_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if fast_bfloat16 else torch.float32
