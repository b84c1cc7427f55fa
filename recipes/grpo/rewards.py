"""The recipe's three rewards: correctness, format and the verifier's."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

from llmv_envs.math.grading import has_box, is_correct
from llmv_rl import GuardedReward, RewardModel, Verifier, VerifierReward
from llmv_rl.completions.chat import completion_steps
from llmv_rl.completions.columns import column
from llmv_rl.placebo import ShuffledRewardModel
from llmv_rl.trainers.async_reward import Remembered

from .own_task import own_function
from .policy import resolve_dtype, stop_token_ids
from .settings import NO_CHECKER, SELF, GrpoSettings


class CorrectnessReward:
    def __init__(self, require_box: bool) -> None:
        self.require_box = require_box
        self.__name__ = "correct"

    def __call__(self, completions: Sequence[Any], answer: Sequence[str], **_: Any) -> list[float]:
        texts = map(completion_text, completions)
        return [float(is_correct(text, gold, self.require_box)) for text, gold in zip(texts, answer, strict=True)]


class FormatReward:
    """1 for a completion that has a boxed answer and stops by itself."""

    def __init__(self, stop_ids: Collection[int]) -> None:
        self.stop_ids = stop_ids
        self.__name__ = "format"

    def __call__(self, completions: Sequence[Any], completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
        return [
            float(has_box(completion_text(completion)) and ids[-1] in self.stop_ids)
            for completion, ids in zip(completions, completion_ids, strict=True)
        ]


def completion_text(completion: Any, keep_thinking: bool = False) -> str:
    return "\n\n".join(completion_steps(completion, keep_thinking))


def correctness_of(settings: GrpoSettings) -> Remembered | None:
    """Remembered, so that it runs once a step however many ask."""
    if settings.reward == NO_CHECKER:
        return None
    own = own_function(settings.reward, "--reward") if settings.reward else None
    correct = Remembered(own or CorrectnessReward(settings.require_box))
    correct.__name__ = "correct"
    return correct


def graded_outside_training(correct: Remembered, batch: dict[str, Any], state: Any) -> Sequence[Any]:
    """The function gets all that TRL would give it, but logs nothing."""
    unlogged = dict.fromkeys(("log_metric", "log_extra"), lambda *_, **__: None)
    return column(batch | unlogged | {"trainer_state": state}, correct)


def briefing_of(settings: GrpoSettings) -> dict[str, Any]:
    """The columns that the verifier sees."""
    reference = "answer" if settings.use_reference else None
    return {
        "reference_column": reference,
        "criteria_column": settings.criteria_column,
        "evidence": settings.evidence_column,
    }


def build_rewards(
    settings: GrpoSettings, policy: Any, tokenizer: Any, verifier: Verifier | None
) -> dict[Callable[..., Any], float]:
    """Each reward function with its weight. Without `verifier`, the policy's base weights judge."""
    correct = correctness_of(settings)
    rewards: dict[Callable[..., Any], float] = {correct: settings.correct_weight} if correct else {}
    if settings.format_weight or not settings.reward:
        rewards[FormatReward(stop_token_ids(policy, tokenizer))] = settings.format_weight
    if not settings.beta:
        return rewards
    model = (ShuffledRewardModel if settings.placebo else RewardModel)(
        verifier or _own_verifier(settings, policy, tokenizer),
        settings.mode,
        on_error=settings.on_error,
        **asdict(settings.tournament),
        seed=settings.seed,
        frames=settings.max_completion_steps,
    )
    shared: dict[str, Any] = {
        "group_size": settings.group_size,
        **briefing_of(settings),
        "correctness": correct,
        "other_rewards": [reward for reward, weight in rewards.items() if weight],
        "only_tied_groups": settings.only_tied_groups,
        "split": settings.split,
    }
    if not settings.is_guarded:
        return rewards | {VerifierReward(model, standardize=settings.standardize, **shared): settings.beta}
    extras: Any = {reward: weight for reward, weight in rewards.items() if weight and reward is not correct}
    guarded = GuardedReward(
        model, weight=settings.beta, provisional_trust=settings.provisional_trust, extra_rewards=extras, **shared
    )
    return dict.fromkeys(rewards, 0.0) | {guarded: 1.0}  # The guard pays the others, which stay to be logged.


def restore_hacking_watch(rewards: Iterable[Any], rows: Sequence[dict[str, Any]]) -> None:
    """A resumed run is still compared with its own beginning."""
    for reward in (each for each in rewards if isinstance(each, VerifierReward)):
        for row in (each for each in rows if "verifier/hacking_alarm" in each):
            reward.hacking_watch.update(row["verifier/mean"], row["verifier/accuracy"])


def load_verifier(settings: GrpoSettings) -> Verifier | None:
    """The verifier, unless it is the policy itself or none is needed."""
    if not settings.beta or settings.verifier.model == SELF:
        return None
    return replace(settings.verifier, dtype=resolve_dtype(settings)).load()


def _own_verifier(settings: GrpoSettings, policy: Any, tokenizer: Any) -> Verifier:
    config = settings.verifier
    return Verifier.from_model(
        policy, tokenizer, max_prompt_tokens=config.max_prompt_tokens, **config.verifier_arguments()
    )
