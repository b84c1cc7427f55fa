"""Says, from the policy's own first samples, whether a verifier is likely to repay its time."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple

Grades = Sequence[float | None]  # Of one group.

# The pass rates at which our studies saw a gain, and at which they saw none. See docs/evidence.md.
GAIN_UP_TO = 0.004
NO_GAIN_FROM = 0.06
# The speed-ups in completions that they saw from the first kind of start.
LEAST_GAIN, GREATEST_GAIN = 1.9, 25
# A run's first steps are enough to advise from once they have this many completions.
LEAST_STEPS, LEAST_COMPLETIONS = 3, 64


class Cost(NamedTuple):
    """Of one training step."""

    tokens: float
    seconds: float


def group_metrics(groups: Sequence[Grades]) -> dict[str, float]:
    """The share of completions that are right, and of groups that are all wrong, mixed and all right.

    A completion is right if it has full marks. Those with no grade are left out.
    """
    passed = [[grade >= 1 for grade in group if grade is not None and not math.isnan(grade)] for group in groups]
    passed = [group for group in passed if group]
    if not passed:
        return {}
    return {
        "groups/pass_rate": fmean(is_right for group in passed for is_right in group),
        "groups/all_wrong": fmean(not any(group) for group in passed),
        "groups/mixed": fmean(any(group) and not all(group) for group in passed),
        "groups/all_right": fmean(all(group) for group in passed),
    }


def advise(shares: Mapping[str, float], completions: int, policy: Cost, judge: Cost | None) -> str:
    """Three lines: how the groups fall, what a step costs, and what to expect. `shares` is from `group_metrics`."""
    groups = (
        f"{shares['groups/pass_rate']:.2%} of {completions:,} completions are right. Of the groups, "
        f"{shares['groups/all_wrong']:.0%} are all wrong, {shares['groups/mixed']:.0%} are mixed and "
        f"{shares['groups/all_right']:.0%} are all right."
    )
    costs = f"A step takes the policy {policy.tokens:,.0f} tokens and {policy.seconds:.3g} s"
    if judge is None:
        return f"{groups}\n{costs}.\nNo judge was timed, and {_outlook(shares, completions, break_even=None)}."
    break_even = 1 + judge.seconds / policy.seconds
    return (
        f"{groups}\n{costs}, and the judge {judge.tokens:,.0f} tokens and {judge.seconds:.3g} s.\n"
        f"The judge repays that time if the run needs {break_even:.1f} times fewer completions; "
        f"{_outlook(shares, completions, break_even)}."
    )


def advise_from_steps(rows: Sequence[Mapping[str, Any]], completions_per_step: int) -> str:
    """`advise`, from the metrics of a run's first steps. The median leaves out the first step's warming up."""
    # The policy may learn quickly, so the shares come from no more steps than are needed.
    earliest = rows[: math.ceil(LEAST_COMPLETIONS / completions_per_step)]
    shares = {name: fmean(row[name] for row in earliest) for name in rows[0] if name.startswith("groups/")}
    policy_seconds = median(row["step_time"] - row.get("verifier/seconds", 0) for row in rows)
    policy = Cost(rows[-1]["num_tokens"] / rows[-1]["step"], policy_seconds)
    judge = None
    if all("verifier/seconds" in row for row in rows):
        tokens = fmean(row["verifier/prompt_tokens"] + row["verifier/output_tokens"] for row in rows)
        judge = Cost(tokens, median(row["verifier/seconds"] for row in rows))
    return advise(shares, len(earliest) * completions_per_step, policy, judge)


def _outlook(shares: Mapping[str, float], completions: int, break_even: float | None) -> str:
    pass_rate = shares["groups/pass_rate"]
    if pass_rate < NO_GAIN_FROM and completions < LEAST_COMPLETIONS:
        return "these are too few completions to say whether right answers are rare"
    if shares["groups/all_right"] >= 0.9:
        return "the policy solves these problems already, so no judge can help: train on harder ones"
    if pass_rate >= NO_GAIN_FROM:
        return (
            f"our studies saw no gain once {NO_GAIN_FROM:.0%} of answers were right, so compare with "
            "--verifier-weight 0, or train on the unsolved problems with --unsolved-in"
        )
    if pass_rate > GAIN_UP_TO:
        return (
            f"our studies saw {LEAST_GAIN} times fewer completions at a pass rate of {GAIN_UP_TO:.1%} and no gain at "
            f"{NO_GAIN_FROM:.0%}, so expect little"
        )
    seen = f"when nearly all groups were all wrong, our studies needed {LEAST_GAIN} to {GREATEST_GAIN} times fewer"
    if break_even is not None and break_even > GREATEST_GAIN:
        return f"{seen}, so expect it to save completions but not time"
    return f"{seen}, so a judge that can tell a near miss from a far one may pay"
