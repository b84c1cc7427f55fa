"""Whether a DSRL run can start on this machine."""

import sys
from collections import defaultdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch
from packaging.version import Version

from llmv_rl.backends.local.loading import ModelSource

from ..runs import machine
from ..runs.checks import Caution, Checks, Unchecked
from ..runs.machine import GIB, has_gpu
from ..runs.models import Model, check_dataset, check_nvcc_for, local_model, verifier_checks
from .settings import STAND_IN, Settings

OLDEST_LEROBOT = "0.7.1"
SIMULATOR = ["libero", "robosuite", "mujoco", "gymnasium", "stable_baselines3", "imageio", "matplotlib"]
# An estimate of the activations on a GPU: a pass of frames through an 8B verifier, and a batch through pi-zero.
WORKING_BYTES = 8 * GIB
SIMULATOR_BYTES = GIB
# Two 64 px pictures and a few numbers, or the numbers alone.
TRANSITION_BYTES = {"pixels": 2 * 64 * 64 * 3 + 256, "objects": 256}


def checks(settings: Settings, folder: Path) -> Checks:
    """Return the checks by name, in order. The later ones use what the earlier ones found of the models."""
    run = _PlannedRun(settings, folder)
    found = {
        "card": run.check_gpu,
        "packages": run.check_packages,
        "compiler": run.check_compiler,
        "nvcc": lambda: check_nvcc_for(run.verifier_config),
        "renderer": run.check_renderer,
        "meshes": run.check_meshes,
    }
    if run.policy:
        found["lerobot"] = _check_lerobot
        found["pi-zero"] = run.policy.check
        found["tokenizer"] = run.check_tokenizer
        found["textures"] = run.check_textures
    if run.verifier_config:
        found |= verifier_checks(run.verifier_config, run.verifier, frames=True)
    return found | {"memory": run.check_memory, "disk": run.check_disk, "kernels": run.check_kernels}


class _PlannedRun:
    """The models that a run would load, and where."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self.settings, self.folder = settings, folder
        self.policy = None if settings.policy == STAND_IN else Model(settings.policy)
        self.verifier_config = settings.verifier if settings.weight and settings.has_model else None
        self.verifier = local_model(self.verifier_config) if self.verifier_config else None
        self.verifier_device = settings.verifier.device or settings.device
        self.wants_gpu = settings.device.startswith("cuda")

    def check_gpu(self) -> str:
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        devices = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
        found = machine.check_gpu() if self.wants_gpu and has_gpu() else "this run uses the CPU"
        if (device := self.settings.device) not in devices:
            raise ValueError(f"this machine has no device {device}: use --preset cpu, or --device {devices[-1]}")
        return found

    def check_packages(self) -> str:
        return machine.check_packages({"libero": SIMULATOR} | ({"wandb": ["wandb"]} if self.settings.wandb else {}))

    def check_compiler(self) -> str | None:
        if not (self.verifier and self.verifier_device.startswith("cuda") and has_gpu()):
            return None
        try:
            return machine.check_compiler()
        except ValueError as error:
            raise Caution(f"the verifier will be slower: {error}") from None

    def check_renderer(self) -> str:
        _need_the_simulator()
        from llmv_envs.libero import gl
        from llmv_envs.libero.environment import find_task

        find_task(self.settings.suite, self.settings.task)  # This loads the other GL libraries too.
        name = gl.renderer_name(self.settings.gpu_index)
        if self.wants_gpu and gl.is_software(name):
            raise Caution(
                f"frames will be drawn in software, by {name}, which is slow; install NVIDIA's EGL library "
                "(libnvidia-gl on Ubuntu), or start the container with NVIDIA_DRIVER_CAPABILITIES=all"
            )
        return name

    def check_meshes(self) -> str:
        _need_the_simulator()
        from llmv_envs.libero.installation import HUB_DATASET, MESH_FIX, find_assets, local_assets

        if folder := local_assets(self.settings.assets):
            return str(find_assets(folder))
        try:
            return check_dataset(HUB_DATASET)
        except ValueError:
            raise ValueError(f"they are not here, and the Hub did not give {HUB_DATASET}; {MESH_FIX}") from None

    def check_tokenizer(self) -> str:
        assert self.policy is not None
        for step in self.policy.read_json("policy_preprocessor.json").get("steps", []):
            if "tokenizer_name" in step.get("artifacts", {}):
                return "the checkpoint has its own"
            if name := step.get("config", {}).get("tokenizer_name"):
                return Model(name).check_tokenizer()
        raise ValueError(f"{self.policy.name} names none in a policy_preprocessor.json; give a lerobot checkpoint")

    def check_textures(self) -> str:
        if not self.settings.linear_textures:
            raise Caution(
                "some scenes will be darker than pi-zero's training data; give --linear-textures to a new run"
            )
        return "drawn as in pi-zero's training data"

    def check_memory(self) -> str:
        held: defaultdict[torch.device, float] = defaultdict(float)
        if self.policy:
            held[self._place(self.settings.device).device] += self.policy.stored_bytes
        if self.verifier:
            place = self._place(self.verifier_device)
            held[place.device] += self.verifier.loaded_bytes(place.dtype)
        simulators = min(self.settings.eval_batch_size, self.settings.eval_episodes) * SIMULATOR_BYTES
        on_cpu = held.pop(torch.device("cpu"), 0)
        fix = "move the verifier with --verifier-device or --verifier-url, or choose a smaller --verifier"
        found = [machine.check_memory(gpu, weights, WORKING_BYTES, fix) for gpu, weights in held.items()]
        fix = "lower --eval-batch-size, or choose smaller models"
        return "; ".join([*found, machine.check_memory(torch.device("cpu"), on_cpu, simulators, fix)])

    def check_disk(self) -> str:
        settings = self.settings
        transitions = min(settings.buffer_size, settings.max_steps // settings.chunk)
        downloads = sum(model.to_download for model in (self.policy, self.verifier) if model)
        # The last checkpoint is removed only when the next is whole.
        return machine.check_disk(downloads, self.folder, 2 * transitions * TRANSITION_BYTES[settings.observe])

    def check_kernels(self) -> str | None:
        if not (self.verifier and torch.cuda.is_available()):
            return None
        place = self._place(self.verifier_device)
        return machine.check_kernels(place.device, place.dtype, self.verifier.text_config)

    def _place(self, device: str) -> ModelSource:
        """The device and the precision that a verifier would get there."""
        try:
            return ModelSource(self.settings.verifier.model, device, self.settings.verifier.dtype)
        except ValueError:
            if device == self.settings.device and device != "cpu" and not torch.cuda.is_available():
                raise Unchecked("it needs a GPU") from None
            raise


def _check_lerobot() -> str:
    fix = "LLMV_INSTALL=gpu ./run installs both"
    if sys.version_info < (3, 12):
        raise ValueError(f"pi-zero needs lerobot, which needs Python 3.12 or later; {fix}")
    if find_spec("lerobot") is None or Version(found := version("lerobot")) < Version(OLDEST_LEROBOT):
        raise ValueError(f'pi-zero needs lerobot {OLDEST_LEROBOT} or later; run pip install ".[pi0]" in the checkout')
    return found


def _need_the_simulator() -> None:
    if any(find_spec(name) is None for name in SIMULATOR):
        raise Unchecked("it needs the simulator's packages")
