"""TRL's trainer with the recipe's settings or, for `--mode process`, the one that credits each step."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PrinterCallback, set_seed
from trl import GRPOConfig, GRPOTrainer

from llmv_rl.trainers.process_grpo import ProcessGRPOTrainer, no_outcome

from .advice import group_metrics
from .merging import send_whole_adapter_to_vllm
from .own_task import load_tools
from .policy import Batch, Problem
from .rewards import Rewards, verifier_among
from .settings import GrpoSettings


class Checkpoint(NamedTuple):
    path: str | None
    step: int


class _EpisodesPlayed(Exception):
    """Carries a batch out of TRL's step, before anything is paid."""


class RecipeTrainer(GRPOTrainer):
    """Opens two things that TRL shows to no public hook: a step's completions, and episodes outside training.

    `on_rollouts` gets this process's batch, each reward function's values `[completions, functions]`, and TRL's
    tensors for the step.
    """

    on_rollouts: Callable[[Batch, torch.Tensor, dict[str, Any]], None] | None = None
    _only_playing = False

    def play(self, problems: Sequence[Problem]) -> Batch:
        """One episode of each problem, with its tools and its environment, as a reward function would get them."""
        was_training = self.model.training
        self._only_playing = True
        self.model.eval()
        try:
            GRPOTrainer._generate_and_score_completions(self, list(problems))
        except _EpisodesPlayed as played:
            return self.outside_training(played.args[0])
        finally:
            self._only_playing = False
            self.model.train(was_training)
        raise RuntimeError("this version of TRL did not ask for the rewards")

    def outside_training(self, batch: Batch) -> Batch:
        """Add all else that TRL gives a reward function. What the function logs is dropped."""
        # A reward finds the trainer, and so the policy's template and tools, through this method.
        return batch | {"trainer_state": self.state, "log_metric": self._drop, "log_extra": self._drop}

    def _drop(self, *_: Any, **__: Any) -> None:
        pass

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Any:
        batch = {name: [row[name] for row in inputs] for name in inputs[0] if name != "prompt"}
        batch |= {"prompts": prompts, "completions": completions, "completion_ids": completion_ids_list}
        if self.environments is not None:
            batch["environments"] = self.environments
        if self._only_playing:
            raise _EpisodesPlayed(batch)
        self._batch = batch
        self._rewards_of_all_ranks = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        if "correct" in self.reward_func_names:
            grades = self._rewards_of_all_ranks[:, self.reward_func_names.index("correct")]
            for name, value in group_metrics(grades.view(-1, self.num_generations).tolist()).items():
                self._metrics["train"][name].append(value)
        return self._rewards_of_all_ranks

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        output = super()._generate_and_score_completions(inputs)
        if self.on_rollouts:
            first = self.accelerator.process_index * len(inputs)
            self.on_rollouts(
                self.outside_training(self._batch),
                self._rewards_of_all_ranks[first : first + len(inputs)].cpu(),
                output,
            )
        return output


class RecipeProcessTrainer(RecipeTrainer, ProcessGRPOTrainer):
    pass


def build_trainer(
    settings: GrpoSettings, folder: Path, policy: Any, tokenizer: Any, rewards: Rewards, problems: Any
) -> RecipeTrainer:
    tools = load_tools(settings)
    arguments = {
        "train_dataset": problems,
        "processing_class": tokenizer,
        "tools": tools.functions or None,
        "environment_factory": tools.environment_factory,
    }
    kind: Any = RecipeTrainer
    outcome_rewards = dict(rewards)
    if settings.credits_steps and (verifier_reward := verifier_among(rewards)):
        kind = RecipeProcessTrainer
        arguments |= {"process_reward": verifier_reward, "process_weight": outcome_rewards.pop(verifier_reward)}
    config = trainer_config(settings, folder, list(outcome_rewards.values()))
    trainer = kind(policy, list(outcome_rewards) or no_outcome, config, **arguments)
    trainer.remove_callback(PrinterCallback)
    if settings.kl_weight:
        # TRL copies the adapter for the KL term. Ours starts at zero, so the base model is the same reference.
        policy.delete_adapter("ref")
    if settings.use_vllm:
        send_whole_adapter_to_vllm(trainer.vllm_generation.llm.llm_engine.model_config.dtype)
        set_seed(settings.seed + trainer.accelerator.process_index)  # The engine has just seeded with the rank alone.
    return trainer


def trainer_config(settings: GrpoSettings, folder: Path, reward_weights: Sequence[float]) -> GRPOConfig:
    on_gpu = torch.cuda.is_available()
    per_process = settings.completions_per_step // settings.processes
    micro_batch_size = math.gcd(settings.micro_batch_size, per_process)
    return GRPOConfig(
        output_dir=str(folder),
        seed=settings.seed,
        use_cpu=not on_gpu,
        bf16=on_gpu and settings.policy_dtype == "bfloat16",
        max_steps=settings.max_steps,
        learning_rate=settings.learning_rate,
        lr_scheduler_type="constant",
        num_generations=settings.group_size,
        num_generations_eval=1,
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=per_process // micro_batch_size,
        gradient_checkpointing=settings.gradient_checkpointing,
        ddp_find_unused_parameters=False,
        max_completion_length=settings.max_new_tokens,
        temperature=settings.temperature,
        chat_template_kwargs=settings.chat_template_kwargs,
        use_vllm=settings.use_vllm,
        vllm_gpu_memory_utilization=settings.vllm_memory,
        vllm_max_model_length=settings.max_problem_tokens + settings.max_new_tokens + 256,  # With the chat template.
        # The default drops whole completions on which vLLM and the trainer disagree, long ones most often.
        vllm_importance_sampling_mode="token_truncate",
        reward_weights=list(reward_weights) or None,
        beta=settings.kl_weight,  # Our own beta, the verifier's weight, is among the reward weights.
        scale_rewards="none",  # Dividing by the group's deviation would undo the verifier's small weight.
        mask_truncated_completions=settings.mask_cut_off,
        logging_steps=1,
        save_steps=settings.save_every,
        save_total_limit=2,
        report_to="none",
        disable_tqdm=True,
    )


def latest_checkpoint(folder: Path) -> Checkpoint:
    """The newest whole checkpoint. The trainer's state is written last, so a torn one lacks it."""
    whole = [Checkpoint(None, 0)]
    for state in folder.glob("checkpoint-*/trainer_state.json"):
        with suppress(ValueError):
            whole.append(Checkpoint(str(state.parent), json.loads(state.read_bytes())["global_step"]))
    return max(whole, key=lambda checkpoint: checkpoint.step)
