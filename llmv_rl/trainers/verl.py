"""The reward as verl's `compute_score`."""

from collections.abc import Callable, Mapping
from typing import Any

from ..completions.columns import awaited
from ..completions.reward import VerifierReward
from .one_sample import check_one_at_a_time

_TASK_KEYS = ("prompt", "question", "problem")


def verl_reward(
    reward: VerifierReward, correctness: Callable[..., Any] | None = None, weight: float | None = None
) -> Callable[..., dict[str, float]]:
    """A `compute_score` that pays `correctness + weight * reward`.

    verl does not pass the prompt, so each row's `extra_info` must hold it as "prompt", "question" or "problem".
    The other keys of `extra_info` are the reward's columns, beside "ground_truth" and "data_source".

    Args:
        reward: in the outcome or process mode, as a rule on a `RewardClient`.
        correctness: another `compute_score`, such as verl's `default_compute_score`.
        weight: 0.1 beside `correctness`, and otherwise 1.
    """
    share = (0.1 if correctness else 1.0) if weight is None else weight
    check_one_at_a_time(reward, share, "verl")

    def compute_score(
        data_source: str, solution_str: str, ground_truth: Any, extra_info: Mapping[str, Any] | None = None, **_: Any
    ) -> dict[str, float]:
        row = {**(extra_info or {}), "ground_truth": ground_truth, "data_source": data_source}
        task = next((row[key] for key in _TASK_KEYS if row.get(key) is not None), None)
        if task is None:
            raise ValueError(f"verl does not pass the prompt; put it in extra_info as one of {', '.join(_TASK_KEYS)}")
        batch = {name: [value] for name, value in row.items()}
        batch |= {"prompts": [task.tolist() if hasattr(task, "tolist") else task], "completions": [solution_str]}
        [score] = reward(**batch)
        if correctness is None:
            return {"score": share * score, "verifier": score}
        graded = correctness(
            data_source=data_source, solution_str=solution_str, ground_truth=ground_truth, extra_info=extra_info
        )
        logged = (
            dict(graded) if isinstance(graded := awaited(graded), Mapping) else {"score": graded, "acc": float(graded)}
        )
        return logged | {"score": float(logged["score"]) + share * score, "verifier": score}

    return compute_score
