import pytest

from llmv_recipes.dsrl.stalls import GaveUp, SuccessWatch
from llmv_recipes.grpo.monitor import StallWatch

FAILURE, SUCCESS = {"train/success": 0.0}, {"train/success": 1.0}


def step(cut_off, gradient):
    return {"completions/clipped_ratio": cut_off, "grad_norm": gradient}


def test_a_stall_must_last_and_an_evaluation_shows_it_at_once():
    watch = StallWatch(512)
    healthy_in_between = [step(1, 0), step(0.95, 0), step(0.5, 0), step(1, 0), step(1, 0.1), step(0, 0)]
    assert not any(map(watch.warnings, [{"eval/cut_off_share": 0.5}, *healthy_in_between]))
    [warning] = watch.warnings({"eval/cut_off_share": 1.0})
    assert "--max-new-tokens 512" in warning and not watch.warnings({"eval/cut_off_share": 1.0})


def test_failures_are_counted_across_a_resume():
    watch = SuccessWatch(100, False, [FAILURE] * 40)
    assert [count for count in range(41, 101) if watch.warning(FAILURE)] == [50, 100]
    with pytest.raises(GaveUp, match="first 100"):
        watch.stop_if_hopeless()


@pytest.mark.parametrize(("shapes_failures", "earlier"), [(True, []), (False, [FAILURE, SUCCESS])])
def test_a_run_with_something_to_learn_from_is_left_alone(shapes_failures, earlier):
    watch = SuccessWatch(10, shapes_failures, earlier)
    assert not any(map(watch.warning, [FAILURE] * 100))
    watch.stop_if_hopeless()
