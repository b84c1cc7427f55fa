"""Checks of the machine: its GPU, compiler, packages, memory and disk."""

import os
import shutil
import subprocess
import sysconfig
import warnings
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from huggingface_hub import constants

from llmv_rl.backends.local.kernels.choice import Heads, choose_kernels
from llmv_rl.errors import VerifierWarning

from .checks import Caution

GIB = 2**30
OLDEST_DRIVER = 580  # for CUDA 13
DEFAULT_NVCC = "/usr/local/cuda/bin/nvcc"
# CUDA's context, cuBLAS's workspaces and what the allocator cannot reuse.
GPU_OVERHEAD = 3 * GIB


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


class Gpu(NamedTuple):
    name: str
    driver: str


def listed_gpus() -> list[Gpu]:
    """List the GPUs that the driver knows, whether or not PyTorch can use them."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True)
    if listing.returncode:
        return []
    rows = [line.rpartition(", ") for line in listing.stdout.splitlines()]
    return [Gpu(name, driver) for name, _, driver in rows if driver[:1].isdigit()]


def has_gpu() -> bool:
    """Whether there is a GPU. One that PyTorch cannot use counts, so that its owner is told why."""
    return torch.cuda.is_available() or bool(listed_gpus())


def avoid_cudnn_attention() -> None:
    """Turn off cuDNN's attention. It is the default on an H100, and plans anew for each shape of batch."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def check_gpu() -> str:
    """Check that PyTorch can use the GPU. Raises `LookupError` if there is none at all."""
    if torch.cuda.is_available():
        name, (major, minor) = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
        built_for = [int(arch[3:].rstrip("af")) for arch in torch.cuda.get_arch_list() if arch.startswith("sm_")]
        if built_for and 10 * major + minor < min(built_for):
            raise ValueError(f"this PyTorch has no code for the {name}; use a newer GPU, or set CUDA_VISIBLE_DEVICES=")
        return f"{torch.cuda.device_count()} x {name}, with CUDA {torch.version.cuda}"
    if not (gpus := listed_gpus()):
        raise LookupError("no CUDA device was found")
    name, driver = gpus[0]
    if int(driver.partition(".")[0]) < OLDEST_DRIVER:
        cause, fix = f"its driver, {driver}, is older than {OLDEST_DRIVER}", "update the driver"
    elif torch.version.cuda is None:
        cause, fix = "this is its CPU build", "start the command with ./run, which installs the CUDA build"
    else:
        cause, fix = "CUDA did not start", "check CUDA_VISIBLE_DEVICES, and in a container --gpus"
    raise ValueError(f"PyTorch cannot use the {name}, as {cause}; {fix}, or give --preset cpu")


def check_compiler() -> str:
    """Check for the C compiler and headers with which Triton builds a small Python extension on first use."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not (compiler and shutil.which(compiler)):
        raise ValueError("Triton needs a C compiler; on Debian or Ubuntu, apt-get install gcc, or name one in CC")
    headers = sysconfig.get_config_var("INCLUDEPY")
    trial = [compiler, "-fsyntax-only", f"-I{headers}", "-x", "c", "-"]
    if subprocess.run(trial, input=b"#include <Python.h>\n", capture_output=True).returncode:
        package = f"python{sysconfig.get_python_version()}-dev"
        raise ValueError(f"Triton needs Python.h, which {compiler} cannot build from {headers}; install {package}")
    return f"{compiler} finds Python.h"


def check_nvcc(for_a_server: bool) -> str | None:
    """Check for CUDA's compiler. Without it vLLM can die at start-up, when FlashInfer compiles its kernels."""
    if not has_gpu() or find_spec("flashinfer") is None:
        return None
    if find_spec("flashinfer_jit_cache") is not None:
        return "FlashInfer's kernels are already built"
    # FlashInfer looks in this order, and in no other place once a variable is set.
    if toolkit := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        nvcc = shutil.which(f"{toolkit}/bin/nvcc")
    else:
        nvcc = shutil.which("nvcc") or shutil.which(DEFAULT_NVCC)
    if nvcc:
        return nvcc
    if not for_a_server and os.environ.get("VLLM_USE_FLASHINFER_SAMPLER") == "0":
        return "vLLM samples without FlashInfer"
    way_round = "set VLLM_USE_FLASHINFER_SAMPLER=0"
    if for_a_server:
        way_round += " for vllm serve, and give it --gdn-prefill-backend triton"
    raise Caution(f"vLLM may die at start-up, as nvcc was not found; install the CUDA toolkit, or {way_round}")


def check_kernels(device: torch.device, dtype: torch.dtype, config: Any) -> str | None:
    """Check that the local verifier's Triton kernels agree with plain PyTorch, for a model of this `config`."""
    if device.type != "cuda" or not torch.cuda.is_available() or not hasattr(config, "num_key_value_heads"):
        return None
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        kernels = choose_kernels(device, dtype, Heads.of(config))
    for warning in raised:
        if issubclass(warning.category, VerifierWarning):
            raise Caution(f"{warning.message}; scripts/check-gpu shows more")
    return f"the verifier's {type(kernels).__name__} passed their self-check"


def check_packages(extras: Mapping[str, Iterable[str]]) -> str:
    """Check for the modules that the run needs, which `extras` lists under the extra that installs them."""
    missing = {name: extra for extra, modules in extras.items() for name in modules if find_spec(name) is None}
    if missing:
        install = f'pip install ".[{",".join(dict.fromkeys(missing.values()))}]"'
        raise ValueError(f"{', '.join(missing)} not installed; run {install} in the llmv-rl checkout")
    return ", ".join(name for modules in extras.values() for name in modules)


def gpu_memory(device: torch.device) -> tuple[int, int]:
    """Return a GPU's free and total bytes."""
    return torch.cuda.mem_get_info(device)


def check_memory(device: torch.device, certain: float, working: float, fix: str) -> str:
    """Check for room for the `certain` bytes, which are held throughout, and an estimated `working` bytes more."""
    if device.type == "cuda":
        room, _ = gpu_memory(device)
        place = f"{device} has free"
        working += GPU_OVERHEAD
    else:
        room = psutil.virtual_memory().total + psutil.swap_memory().total
        place = "this machine has"
    if certain > room:
        raise ValueError(f"the models need {gib(certain)}, more than the {gib(room)} that {place}; {fix}")
    if certain + working > room:
        raise Caution(f"the peak may reach {gib(certain + working)}, more than the {gib(room)} that {place}; {fix}")
    return f"an estimated peak of {gib(certain + working)}, of the {gib(room)} that {place}"


def check_disk(downloads: int, run_folder: Path, checkpoints: int) -> str:
    """Check for room for so many bytes of downloads and of checkpoints."""
    cache, runs = _nearest_existing(Path(constants.HF_HUB_CACHE)), _nearest_existing(run_folder)
    if downloads > (free := shutil.disk_usage(cache).free):
        raise ValueError(
            f"the downloads need {gib(downloads)} and {cache} has {gib(free)}; set HF_HOME to a larger disk"
        )
    left = shutil.disk_usage(runs).free
    if cache.stat().st_dev == runs.stat().st_dev:
        left -= downloads
    if checkpoints > left:
        raise Caution(f"checkpoints may reach {gib(checkpoints)} and {runs} will have {gib(left)}; move --output-dir")
    return f"{gib(downloads)} to download, and up to {gib(checkpoints)} of checkpoints, with {gib(left)} to spare"


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())
