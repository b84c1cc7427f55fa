"""Whether a GRPO run can start on this machine."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

import torch

from llmv_envs.math.generated import GENERATED
from llmv_rl.tables import SUFFIXES

from ..runs import machine
from ..runs.checks import Caution, Checks, Unchecked
from ..runs.machine import GIB, gib, has_card
from ..runs.models import Model, check_dataset, local_model, verifier_checks
from . import memory
from .own_task import own_function, trainer_arguments
from .precision import resolve_dtype
from .settings import NO_CHECKER, SELF, GrpoSettings

# With 2,048 tokens, fewer than a third of Qwen3-8B's answers to MATH finish.
ROOM_TO_THINK = 4096
# vLLM's own activations and CUDA graphs.
VLLM_OVERHEAD = 2 * GIB


def checks(settings: GrpoSettings, folder: Path) -> Checks:
    run = _Run(settings, folder)
    found = {"card": run.check_card, "packages": run.check_packages, "compiler": run.check_compiler}
    found |= {"generation": run.check_generation, "policy": run.policy.check, "thinking": run.check_thinking}
    found["training data"] = lambda: _check_data(settings.train_data)
    found["held-out data"] = lambda: _check_data(settings.eval_data) if settings.eval_size else None
    found["own task"] = lambda: _check_own_task(settings)
    if run.verifier_config:
        found |= verifier_checks(run.verifier_config, run.verifier, frames=False)
    return found | {"memory": run.check_memory, "disk": run.check_disk, "kernels": run.check_kernels}


class _Run:
    def __init__(self, settings: GrpoSettings, folder: Path) -> None:
        self.settings, self.folder, self.policy = settings, folder, Model(settings.model)
        self.verifier_config = settings.verifier if settings.beta and settings.verifier.model != SELF else None
        self.verifier = local_model(self.verifier_config) if self.verifier_config else None
        self.scorer = self.policy if settings.beta and settings.verifier.model == SELF else self.verifier
        self.models = [self.policy, *filter(None, [self.verifier])]
        self.dtype: torch.dtype = getattr(torch, resolve_dtype(settings))
        self.on_card, self.meant_for_a_card = torch.cuda.is_available(), settings.preset in ("gpu", "paper")
        rank = int(os.environ.get("LOCAL_RANK", 0))
        self.device = torch.device(f"cuda:{rank % torch.cuda.device_count()}" if self.on_card else "cpu")

    def check_card(self) -> str:
        if not (self.on_card or self.meant_for_a_card):
            return "this run uses the CPU"
        try:
            found = machine.check_card()
        except LookupError as error:
            raise Caution(
                f"{error}, so the {self.settings.preset} preset would run on the CPU; try --preset cpu"
            ) from None
        if (processes := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > (cards := torch.cuda.device_count()):
            raise ValueError(f"{processes} processes need a card each; launch with --num_processes {cards}")
        return found

    def check_packages(self) -> str:
        extras = {"grpo": ["trl", "peft", "accelerate", "datasets", "math_verify", "tqdm"]}
        extras |= {
            name: [name] for name, used in [("vllm", self.settings.use_vllm), ("wandb", self.settings.wandb)] if used
        }
        return machine.check_packages(extras)

    def check_compiler(self) -> str | None:
        """On a card, TRL's loss is a Triton kernel."""
        return machine.check_compiler() if self.on_card or (self.meant_for_a_card and has_card()) else None

    def check_generation(self) -> str:
        if not self.settings.use_vllm:
            if self.on_card and self.meant_for_a_card:
                raise Caution("transformers generates several times slower than vLLM; give --use-vllm to a new run")
            return "with transformers"
        if find_spec("vllm") is None:
            raise Unchecked("it needs vllm; --use-vllm false generates with transformers")
        if not self.on_card:
            raise ValueError("vLLM needs a card that PyTorch can use; give --use-vllm false")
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
        if self.on_card:
            fix = f"lower --micro-batch-size, --max-new-tokens or --vllm-memory, or {fix}"
            phases += [memory.scoring_bytes(self.scorer.text_config, settings, itemsize)] if self.scorer else []
        if not settings.use_vllm:
            phases.append(memory.generating_bytes(config, settings, itemsize))
        elif self.on_card:
            held += self._vllms_share()
        return machine.check_memory(self.device, held, max(phases), fix)

    def _vllms_share(self) -> float:
        settings, total = self.settings, machine.card_memory(self.device)[1]
        longest = settings.max_problem_tokens + settings.max_new_tokens
        # vLLM keeps a checkpoint's own half precision, and halves a float32 one.
        least = self.policy.loaded_bytes(torch.bfloat16) + longest * memory.cache_bytes_a_token(
            self.policy.text_config, 2
        )
        if (share := settings.vllm_memory * total) < least:
            raise ValueError(
                f"vLLM gets {gib(share)} of the card, and its copy of the policy needs {gib(least + VLLM_OVERHEAD)}; "
                "raise --vllm-memory, choose a smaller --model, or give --use-vllm false"
            )
        return share

    def check_disk(self) -> str:
        # Three checkpoints for a moment, each with Adam's two moments, and the final adapter.
        checkpoints = 10 * memory.adapter_bytes(self.policy.text_config, self.settings)
        return machine.check_disk(sum(model.to_download for model in self.models), self.folder, checkpoints)

    def check_kernels(self) -> str | None:
        if not (self.scorer and self.on_card):
            return None
        return machine.check_kernels(self.device, self.dtype, self.scorer.text_config)


def _check_own_task(settings: GrpoSettings) -> str | None:
    trainer_arguments(settings)
    if settings.reward not in (None, NO_CHECKER):
        own_function(settings.reward, "--reward")
    return ", ".join(filter(None, [settings.reward, settings.tools, settings.environment])) or None


def _check_data(source: str) -> str:
    path = Path(source).expanduser()
    if source == GENERATED or path.exists():
        return source
    if path.suffix.lower() in SUFFIXES or not re.fullmatch(r"\w[^/]*/[^/]+", source):
        raise ValueError(f"{source} does not exist; give a file, a Hub id or '{GENERATED}'")
    return check_dataset(source.partition(":")[0])
