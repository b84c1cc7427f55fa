"""The flags of `grpo_math.py`."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from llmv_rl import GuardedReward, RewardModel
from llmv_rl.criteria import load_criteria
from llmv_rl.flags import default_of, nested, option
from llmv_rl.rewards import MODES
from llmv_rl.verifier import TournamentConfig, VerifierConfig

from ..runs.settings import VERIFIER_MAY_CHANGE, RecipeSettings, Values

SELF = "self"  # As --verifier: the policy's own frozen base weights.
NO_CHECKER = "none"  # As --reward.
NO_RUBRIC = "none"  # As --criteria-column.


@dataclass(frozen=True)
class GrpoSettings(RecipeSettings):
    """GRPO on maths problems or on a task of your own, rewarded for correctness and by a verifier.

    With --verifier self, the policy's own frozen base weights judge.
    """

    RECIPE = "grpo_math"
    MAY_CHANGE = (
        *("max_steps", "eval_every", "save_every", "eval_batch_size", "wandb", "on_error", "min_mass", "threads"),
        *("micro_batch_size", "gradient_checkpointing", "vllm_memory", "save_rollouts", "show_steps", "stop_at"),
        "referee_url",
        *VERIFIER_MAY_CHANGE,
    )

    model: str = option("Qwen/Qwen3-8B", "the policy: a Hub id or a folder")
    train_data: str = option("generated", "a JSONL, JSON, CSV or Parquet file, a Hub id, or 'generated'")
    eval_data: str = option("generated", "the held-out problems, likewise")
    learning_rate: float = option(2e-5, "constant over the run", minimum=0)
    max_steps: int = option(100, "optimiser steps", minimum=1)
    group_size: int = option(16, "completions a problem", minimum=2)
    groups_per_step: int = option(64, "problems a step, over all processes", minimum=1)
    max_new_tokens: int = option(512, "a completion is cut off here", minimum=1)
    lora_rank: int = option(32, "the adapter's rank", minimum=1)
    beta: float = option(
        0.1, "the verifier's weight, not a KL weight; 0 is the sparse baseline", minimum=0, aliases=["verifier_weight"]
    )
    save_rollouts: bool = option(False, "keep the completions and their scores, for llmv inspect and llmv audit")
    wandb: bool = option(False, "also log to Weights & Biases")

    reward: str | None = option(
        None, "module:function, for a task of your own in place of maths; 'none' for no checker", section="the task"
    )
    tools: str | None = option(None, "module:name of a function, or a list of them, that the policy may call")
    environment: str | None = option(None, "module:name of an environment class, as TRL takes it")
    instruction: str = option("", "follows each problem")
    require_box: bool = option(True, "a maths answer outside \\boxed{} is wrong")
    problem_column: str | None = option(None, "the column of the problems, where it has an unusual name")
    answer_column: str | None = option(None, "the column of the answers, likewise")
    criteria_column: str | None = option(None, "with --reward, each row's rubric; by default 'rubric', or 'none'")
    evidence_column: str | None = option(None, "with --reward, a column that only the verifier sees")
    unsolved_in: str | None = option(None, "a file of rollouts; train only on its problems with no right answer")
    max_problem_tokens: int = option(1024, "longer problems are left out, and named", minimum=1)

    mode: str = option(
        default_of(RewardModel, "mode"),
        "score each completion alone, compare them, or credit each step of each",
        choices=MODES,
        section="the reward",
    )
    guard: bool = option(True, "keep the verifier from overturning correctness; false pays a weighted sum")
    provisional_trust: float = option(
        default_of(GuardedReward, "provisional_trust"),
        "the guard's trust in the verifier at first",
        minimum=0,
        maximum=1,
    )
    correct_weight: float = option(1.0, "reward for a right answer", minimum=0)
    format_weight: float = option(0.0, "reward for a \\boxed answer and a clean stop", minimum=0)
    overlong_penalty: float = option(0.0, "the most that a completion loses for nearing --max-new-tokens", minimum=0)
    overlong_share: float = option(0.2, "the last share of those tokens, over which it grows", minimum=0.01, maximum=1)
    standardize: bool = option(True, "with --guard false, standardise the verifier's reward within each group")
    use_reference: bool = option(False, "show the verifier the correct answer")
    only_tied_groups: bool = option(False, "do not score a group that has both right and wrong answers")
    placebo: bool = option(False, "shuffle the verifier's scores within each group, as a control")
    split: Literal["paragraphs", "lines"] = option("paragraphs", "the process mode's steps")
    max_completion_steps: int = option(16, "in the process mode, more steps than this are merged", minimum=2)
    on_error: Literal["raise", "skip"] = option("raise", "stop with a checkpoint, or give the group no verifier reward")
    token_budget: int | None = option(None, "save and stop when the verifier has read and written this many", minimum=1)

    referee: str | None = option(
        None, "a stronger model, which corrects the verifier and picks the best checkpoint", section="the referee"
    )
    referee_url: str | None = option(None, "a server that has the referee; its key goes in LLMV_REFEREE_API_KEY")
    referee_share: float = option(
        default_of(GuardedReward, "referee_share"),
        "the share of training groups that it scores; with 0 it only evaluates",
        minimum=0,
        maximum=1,
    )

    verifier: VerifierConfig = nested(
        VerifierConfig(SELF, retries=40), omit=["max_frames", "verifier_device", "verifier_dtype"]
    )
    tournament: TournamentConfig = nested(TournamentConfig())

    thinking: bool = option(True, "let a thinking policy think", section="training")
    temperature: float = option(1.0, "of sampling in training", minimum=0.01)
    kl_weight: float = option(0.0, "of the KL divergence from the base model; TRL calls it beta", minimum=0)
    mask_cut_off: bool = option(False, "leave completions that were cut off out of the loss")
    dtype: Literal["auto", "float32", "bfloat16"] = option("auto", "auto is bfloat16 where the hardware has it")
    micro_batch_size: int = option(4, "completions in one backward pass", minimum=1)
    gradient_checkpointing: bool = option(True, "trade time for memory")
    use_vllm: bool = option(False, "generate and evaluate with a vLLM engine beside each process")
    vllm_memory: float = option(0.35, "the share of each GPU that vLLM takes", minimum=0.01)
    threads: int | None = option(None, "of each process on a CPU; by default its share of the cores", minimum=1)

    eval_size: int = option(500, "held-out problems to use; 0 for none", minimum=0, section="evaluating and saving")
    eval_every: int = option(10, "steps between evaluations; 0 for only before and after", minimum=0)
    eval_temperature: float = option(0.0, "of sampling in evaluation; 0 is greedy", minimum=0)
    eval_batch_size: int = option(64, "problems generated at once, unless vLLM generates", minimum=1)
    stop_at: float | None = option(None, "finish early, once the held-out accuracy is this high", minimum=0)
    save_every: int = option(1, "steps between checkpoints", minimum=1)
    show_steps: int = option(2, "in the process mode, completions written to steps.jsonl, ten times a run", minimum=0)

    @classmethod
    def preset_values(cls, preset: str, flags: Values) -> Values:
        """A preset's `maths_task` part says how maths is posed and judged, which is no part of any other task."""
        values = super().preset_values(preset, flags)
        maths_task = values.pop("maths_task")
        return values if flags.get("reward") else values | maths_task

    def __post_init__(self) -> None:
        self._check_reward()
        self._check_verifier()
        if self.referee_config and self.referee_share and not self.is_guarded:
            raise ValueError(
                "a referee corrects the verifier through the guard, which is off here; add --referee-share 0"
            )
        if (self.criteria_column or self.evidence_column) and not self.reward:
            raise ValueError("--criteria-column and --evidence-column need --reward, which keeps a file's columns")
        if self.unsolved_in and not self.has_checker:
            raise ValueError("--unsolved-in needs a checker, to say which problems were solved")
        if self.completions_per_step % self.processes:
            raise ValueError(
                f"{self.completions_per_step} completions a step do not split over {self.processes} processes"
            )
        if self.stop_at is not None and not (self.eval_size and self.eval_every and self.has_checker):
            raise ValueError("--stop-at needs a held-out accuracy, and so a checker, --eval-size and --eval-every")

    def _check_reward(self) -> None:
        if not (self.has_checker or self.beta):
            raise ValueError("--reward none leaves only the verifier, so it takes no --beta 0")
        if not (self.correct_weight or self.format_weight or self.beta):
            raise ValueError("--correct-weight, --format-weight and --beta are all 0, so there is no reward")
        if self.is_guarded and self.has_checker and self.correct_weight != 1:
            raise ValueError("the guard pays 1 for a right answer; for another --correct-weight, add --guard false")
        if not self.guard and self.provisional_trust != GrpoSettings.provisional_trust:
            raise ValueError("--provisional-trust belongs to the guard, which is off here; add --guard true")
        if self.only_tied_groups and not self.pays_correctness:
            raise ValueError("--only-tied-groups leaves the other groups to a checker and its --correct-weight")
        if self.placebo and not self.beta:
            raise ValueError("--placebo shuffles the verifier's scores, and --beta 0 has none")
        if self.placebo and self.mode == "process":
            raise ValueError("--placebo swaps whole completions' scores, so it needs --mode outcome or tournament")

    def _check_verifier(self) -> None:
        verifier = self.verifier
        if verifier.criteria is not None:
            load_criteria(verifier.criteria)
        if self.credits_steps and verifier.view not in (None, "whole"):
            raise ValueError(
                f"--mode process credits every step, and --view {verifier.view} hides some; add --view whole"
            )
        is_elsewhere = verifier.url or verifier.engine != "auto" or verifier.backend_options or verifier.cache
        if verifier.model == SELF and is_elsewhere:
            raise ValueError("a server, an engine, backend options and a score cache need --verifier to name a model")

    def idle_settings(self) -> list[str]:
        """A sentence for each setting that was changed, but that another setting keeps from having any effect."""
        idle = []
        if self.beta and self.mode != "tournament" and self.tournament != TournamentConfig():
            idle.append("--schedule, --pivots, --aggregation and --budget have no effect without --mode tournament")
        if self.is_guarded and not self.standardize:
            idle.append("--standardize has no effect without --guard false")
        if not self.referee and self.referee_share != GrpoSettings.referee_share:
            idle.append("--referee-share has no effect without --referee")
        return idle

    def without_verifier(self) -> "GrpoSettings":
        """The same policy, task and checker, for work that needs no judge."""
        return replace(self, beta=0, placebo=False, correct_weight=1, referee_share=0)

    def ends_at(self, row: Mapping[str, Any]) -> bool:
        """Whether a step with these metrics is the run's last. Training has to begin, however good the start."""
        is_good_enough = self.stop_at is not None and row.get("eval/accuracy", -math.inf) >= self.stop_at
        return row["step"] >= self.max_steps or (row["step"] > 0 and is_good_enough)

    @property
    def policy_dtype(self) -> str:
        """The precision that the policy runs in."""
        if self.dtype != "auto":
            return self.dtype
        # Emulated bfloat16 is far slower than float32.
        if torch.cuda.is_available():
            return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
        return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"

    @property
    def chat_template_kwargs(self) -> dict[str, Any]:
        return {"enable_thinking": self.thinking}

    @property
    def has_checker(self) -> bool:
        return self.reward != NO_CHECKER

    @property
    def pays_correctness(self) -> bool:
        return self.has_checker and self.correct_weight > 0

    @property
    def is_guarded(self) -> bool:
        """With a checker, the guard protects its reward from the verifier's, so it needs both to be paid."""
        return self.guard and self.beta > 0 and (self.pays_correctness or not self.has_checker)

    @property
    def referee_config(self) -> VerifierConfig | None:
        return self.verifier.referee_config(self.referee, self.referee_url)

    @property
    def credits_steps(self) -> bool:
        return self.mode == "process" and self.beta > 0

    @property
    def completions_per_step(self) -> int:
        return self.group_size * self.groups_per_step

    @property
    def processes(self) -> int:
        return int(os.environ.get("WORLD_SIZE", 1))
