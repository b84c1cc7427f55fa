"""Whether a GRPO run can start on this machine."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

import torch

from llmv_envs.math.problems import GENERATED
from llmv_rl.tables import SUFFIXES

from ..runs import machine
from ..runs.checks import Caution, Checks, Unchecked
from ..runs.machine import GIB, gib, has_gpu
from ..runs.models import Model, check_dataset, check_nvcc_for, local_model, verifier_checks
from . import memory
from .own_task import load_checker, load_tools
from .settings import SELF, GrpoSettings

# With 2,048 tokens, fewer than a third of Qwen3-8B's answers to MATH finish.
ROOM_TO_THINK = 4096
# vLLM's own activations and CUDA graphs.
VLLM_OVERHEAD = 2 * GIB


def checks(settings: GrpoSettings, folder: Path) -> Checks:
    """Return the checks by name, in order. The later ones use what the earlier ones found of the models."""
    run = _PlannedRun(settings, folder)
    return {
        "card": run.check_gpu,
        "packages": run.check_packages,
        "compiler": run.check_compiler,
        "nvcc": lambda: check_nvcc_for(run.verifier_config, settings.use_vllm),
        "generation": run.check_generation,
        "policy": run.policy.check,
        "thinking": run.check_thinking,
        "training data": lambda: _check_data(settings.train_data),
        "held-out data": lambda: _check_data(settings.eval_data) if settings.eval_size else None,
        "own task": lambda: _check_own_task(settings),
        **(verifier_checks(run.verifier_config, run.verifier, frames=False) if run.verifier_config else {}),
        **_referee_checks(settings, run.referee),
        "memory": run.check_memory,
        "disk": run.check_disk,
        "kernels": run.check_kernels,
    }


def _referee_checks(settings: GrpoSettings, model: Model | None) -> Checks:
    config = settings.referee_config
    found = verifier_checks(config, model, frames=False) if config else {}
    return {
        "referee" if name in ("verifier", "server") else f"referee's {name}": check for name, check in found.items()
    }


class _PlannedRun:
    """The models that a run would load, and where."""

    def __init__(self, settings: GrpoSettings, folder: Path) -> None:
        self.settings = settings
        self.folder = folder
        self.policy = Model(settings.model)

        judges_itself = settings.beta > 0 and settings.verifier.model == SELF
        self.verifier_config = settings.verifier if settings.beta > 0 and not judges_itself else None
        self.verifier = local_model(self.verifier_config) if self.verifier_config else None
        self.scorer = self.policy if judges_itself else self.verifier  # The model that scores in this process.
        self.referee = local_model(settings.referee_config) if settings.referee_config else None
        self.models = [model for model in (self.policy, self.verifier, self.referee) if model]

        self.dtype: torch.dtype = getattr(torch, settings.policy_dtype)
        self.on_gpu = torch.cuda.is_available()
        self.meant_for_a_gpu = settings.preset in ("gpu", "paper")
        rank = int(os.environ.get("LOCAL_RANK", 0))
        self.device = torch.device(f"cuda:{rank % torch.cuda.device_count()}" if self.on_gpu else "cpu")

    def check_gpu(self) -> str:
        if not (self.on_gpu or self.meant_for_a_gpu):
            return "this run uses the CPU"
        try:
            found = machine.check_gpu()
        except LookupError as error:
            raise Caution(
                f"{error}, so the {self.settings.preset} preset would run on the CPU; try --preset cpu"
            ) from None
        processes, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
        if processes > gpus:
            raise ValueError(f"{processes} processes need a GPU each; launch with --num_processes {gpus}")
        return found

    def check_packages(self) -> str:
        extras = {"grpo": ["trl", "peft", "accelerate", "datasets", "math_verify", "tqdm"]}
        if self.settings.use_vllm:
            extras["vllm"] = ["vllm"]
        if self.settings.wandb:
            extras["wandb"] = ["wandb"]
        return machine.check_packages(extras)

    def check_compiler(self) -> str | None:
        """On a GPU, TRL's loss is a Triton kernel."""
        return machine.check_compiler() if self.on_gpu or (self.meant_for_a_gpu and has_gpu()) else None

    def check_generation(self) -> str:
        if not self.settings.use_vllm:
            if self.on_gpu and self.meant_for_a_gpu:
                raise Caution("transformers generates several times slower than vLLM; give --use-vllm to a new run")
            return "with transformers"
        if find_spec("vllm") is None:
            raise Unchecked("it needs vllm; --use-vllm false generates with transformers")
        if not self.on_gpu:
            raise ValueError("vLLM needs a GPU that PyTorch can use; give --use-vllm false")
        return "with vLLM"

    def check_thinking(self) -> str | None:
        if not self.settings.thinking or not re.search("<think>|enable_thinking", self.policy.chat_template):
            return None
        if (limit := self.settings.max_new_tokens) < ROOM_TO_THINK:
            raise Caution(
                f"a thinking policy seldom finishes in {limit} tokens; "
                f"raise --max-new-tokens to {ROOM_TO_THINK} or more, or give --thinking false"
            )
        return f"the policy has {limit} tokens to think in"

    def check_memory(self) -> str:
        settings, config, itemsize = self.settings, self.policy.text_config, self.dtype.itemsize
        held = sum(model.loaded_bytes(self.dtype) for model in self.models)
        phases = [memory.training_bytes(config, settings, itemsize)]
        fix = "choose a smaller --model, or --preset cpu"
        if self.on_gpu:
            fix = f"lower --micro-batch-size, --max-new-tokens or --vllm-memory, or {fix}"
        if self.on_gpu and self.scorer:
            phases.append(memory.scoring_bytes(self.scorer.text_config, settings, itemsize))
        if not settings.use_vllm:
            phases.append(memory.generating_bytes(config, settings, itemsize))
        elif self.on_gpu:
            held += self._vllms_share()
        return machine.check_memory(self.device, held, max(phases), fix)

    def _vllms_share(self) -> float:
        settings, total = self.settings, machine.gpu_memory(self.device)[1]
        longest = settings.max_problem_tokens + settings.max_new_tokens
        # vLLM keeps a checkpoint's own half precision, and halves a float32 one.
        cache = longest * memory.cache_bytes_a_token(self.policy.text_config, torch.bfloat16.itemsize)
        least = self.policy.loaded_bytes(torch.bfloat16) + cache
        if (share := settings.vllm_memory * total) < least:
            raise ValueError(
                f"vLLM gets {gib(share)} of the GPU, and its copy of the policy needs {gib(least + VLLM_OVERHEAD)}; "
                "raise --vllm-memory, choose a smaller --model, or give --use-vllm false"
            )
        return share

    def check_disk(self) -> str:
        # Three checkpoints for a moment, each with Adam's two moments, and the final adapter.
        checkpoints = 10 * memory.adapter_bytes(self.policy.text_config, self.settings)
        return machine.check_disk(sum(model.to_download for model in self.models), self.folder, checkpoints)

    def check_kernels(self) -> str | None:
        if not (self.scorer and self.on_gpu):
            return None
        return machine.check_kernels(self.device, self.dtype, self.scorer.text_config)


def _check_own_task(settings: GrpoSettings) -> str | None:
    load_tools(settings)
    load_checker(settings)
    return ", ".join(filter(None, [settings.reward, settings.tools, settings.environment])) or None


def _check_data(source: str) -> str:
    path = Path(source).expanduser()
    if source == GENERATED or path.exists():
        return source
    if path.suffix.lower() in SUFFIXES or not re.fullmatch(r"\w[^/]*/[^/]+", source):
        raise ValueError(f"{source} does not exist; give a file, a Hub id or '{GENERATED}'")
    return check_dataset(source.partition(":")[0])
