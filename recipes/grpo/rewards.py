"""The recipe's rewards: correctness, format, length and the verifier's."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, replace
from typing import Any

from trl.rewards import get_soft_overlong_punishment

from llmv_envs.math.grading import has_box, is_correct
from llmv_rl import GuardedReward, RewardModel, Verifier, VerifierReward
from llmv_rl.completions import replies
from llmv_rl.completions.reward import DEFAULT_WEIGHT, DEFAULT_WEIGHT_UNCHECKED
from llmv_rl.placebo import ShuffledRewardModel
from llmv_rl.trainers.async_reward import Remembered

from .own_task import load_checker
from .policy import stop_token_ids
from .settings import NO_RUBRIC, SELF, GrpoSettings

Rewards = dict[Callable[..., Any], float]  # Each reward function, with its weight.


def load_verifier(settings: GrpoSettings) -> Verifier | None:
    """Load the verifier, unless it is the policy itself or none is needed."""
    if not settings.beta or settings.verifier.model == SELF:
        return None
    return replace(settings.verifier, dtype=settings.policy_dtype).load()


def load_referee(settings: GrpoSettings) -> Verifier | None:
    config = settings.referee_config
    return replace(config, dtype=settings.policy_dtype).load() if config else None


def build_rewards(
    settings: GrpoSettings, policy: Any, tokenizer: Any, verifier: Verifier | None, referee: Verifier | None = None
) -> Rewards:
    """The trainer's reward functions. Without `verifier`, the policy's base weights judge."""
    rewards: Rewards = {}
    checker = build_checker(settings)
    if checker:
        rewards[checker] = settings.correct_weight
    if settings.format_weight or not settings.reward:
        rewards[format_reward(stop_token_ids(policy, tokenizer))] = settings.format_weight
    if settings.overlong_penalty:
        ramp = math.ceil(settings.overlong_share * settings.max_new_tokens)
        rewards[get_soft_overlong_punishment(settings.max_new_tokens, ramp)] = settings.overlong_penalty
    if not settings.beta:
        return rewards

    if verifier is None:
        config = settings.verifier
        verifier = Verifier.from_model(
            policy, tokenizer, max_prompt_tokens=config.max_prompt_tokens, **config.verifier_arguments()
        )
    model = (ShuffledRewardModel if settings.placebo else RewardModel)(
        verifier,
        settings.mode,
        on_error=settings.on_error,
        seed=settings.seed,
        frames=settings.max_completion_steps,
        **asdict(settings.tournament),
    )
    paid = {reward: weight for reward, weight in rewards.items() if weight}
    arguments: dict[str, Any] = {
        **judge_context(settings),
        "group_size": settings.group_size,
        "correctness": checker,
        "other_rewards": list(paid),
        "only_tied_groups": settings.only_tied_groups,
        "split": settings.split,
    }
    if not settings.is_guarded:
        return rewards | {VerifierReward(model, standardize=settings.standardize, **arguments): settings.beta}
    extras: Any = {reward: weight for reward, weight in paid.items() if reward is not checker}
    guard = GuardedReward(
        model,
        referee=referee if settings.referee_share else None,
        referee_share=settings.referee_share,
        seed=settings.seed,
        # A preset's weight is that of a bonus beside a checker. With none, the verifier is the whole reward.
        weight=settings.beta if checker else settings.beta * DEFAULT_WEIGHT_UNCHECKED / DEFAULT_WEIGHT,
        provisional_trust=settings.provisional_trust,
        extra_rewards=extras,
        **arguments,
    )
    return dict.fromkeys(rewards, 0.0) | {guard: 1.0}  # The guard pays the others, which stay to be logged.


def judge_context(settings: GrpoSettings) -> dict[str, Any]:
    """The arguments of a reward that say what the judge sees beside a prompt and its completion."""
    return {
        "reference_column": "answer" if settings.use_reference else None,
        "criteria_column": False if settings.criteria_column == NO_RUBRIC else settings.criteria_column,
        "evidence": settings.evidence_column,
        "tools": True,
    }


def verifier_among(rewards: Rewards) -> VerifierReward | None:
    return next((reward for reward in rewards if isinstance(reward, VerifierReward)), None)


def judge_of(reward: VerifierReward) -> Verifier:
    assert isinstance(reward.model, RewardModel)  # The recipe uses no reward service.
    return reward.model.verifier


def build_checker(settings: GrpoSettings) -> Remembered | None:
    """The user's checker or the maths grader. It is remembered, so that it runs once a step however many ask."""
    if not settings.has_checker:
        return None

    def grade_maths(answer: Sequence[str], **batch: Any) -> list[float | None]:
        rows = zip(replies(batch), answer, strict=True)
        grades = [is_correct(reply, gold, settings.require_box) for reply, gold in rows]
        return [None if grade is None else float(grade) for grade in grades]

    checker = Remembered(load_checker(settings) or grade_maths)
    checker.__name__ = "correct"
    return checker


def format_reward(stop_ids: Collection[int]) -> Callable[..., list[float]]:
    """A reward of 1 for a completion whose reply has a boxed answer, and which stops by itself."""

    def format(**batch: Any) -> list[float]:
        rows = zip(replies(batch), batch["completion_ids"], strict=True)
        return [float(has_box(reply) and ids[-1] in stop_ids) for reply, ids in rows]

    return format


def restore_hacking_watch(rewards: Rewards, rows: Sequence[dict[str, Any]]) -> None:
    """Replay a resumed run's metrics, so that it is still compared with its own beginning."""
    if reward := verifier_among(rewards):
        for row in rows:
            if "verifier/mean" in row and "verifier/accuracy" in row:
                reward.hacking_watch.update(row["verifier/mean"], row["verifier/accuracy"])
