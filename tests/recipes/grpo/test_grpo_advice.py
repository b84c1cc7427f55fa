import math
import re

import pytest

from llmv_recipes.grpo.advice import Cost, advise, advise_from_steps, group_metrics


def test_groups_are_counted_without_the_completions_that_have_no_grade():
    groups = [[0, 0.5, None], [1, 0, math.nan], [1, 1, None], [None, None, None]]
    expected = {"pass_rate": 1 / 2, "all_wrong": 1 / 3, "mixed": 1 / 3, "all_right": 1 / 3}
    assert group_metrics(groups) == pytest.approx({f"groups/{name}": share for name, share in expected.items()})
    assert group_metrics([[None]]) == {}


@pytest.mark.parametrize(
    ("right", "judge_seconds", "expected"),
    [
        (0, 1, "needs 1.5 times fewer completions; when nearly all groups were all wrong.*may pay"),
        (0, 200, "needs 101.0 times fewer completions; .*save completions but not time"),
        (16, 1, "expect little"),
        (200, 1, "no gain once 6% of answers were right"),
        (800, 1, "no judge can help"),
    ],
)
def test_the_advice_follows_from_the_pass_rate_and_the_times(right, judge_seconds, expected):
    grades = [1.0] * right + [0.0] * (800 - right)
    shares = group_metrics([grades[start::100] for start in range(100)])
    assert re.search(expected, advise(shares, 800, Cost(10, 2), Cost(30, judge_seconds)))


def test_a_run_is_advised_by_its_first_samples_and_its_usual_times():
    verifier = {"verifier/prompt_tokens": 90, "verifier/output_tokens": 10}
    rows = [
        {"step": step, "num_tokens": 500 * step, "step_time": judged + 2, "verifier/seconds": judged, **verifier}
        | group_metrics([[right] * 8] * 8)
        for step, judged, right in [(1, 60, 0), (2, 6, 1), (3, 6, 1)]
    ]
    assert advise_from_steps(rows, 64).splitlines()[:2] == [
        "0.00% of 64 completions are right. Of the groups, 100% are all wrong, 0% are mixed and 0% are all right.",
        "A step takes the policy 500 tokens and 2 s, and the judge 100 tokens and 6 s.",
    ]
