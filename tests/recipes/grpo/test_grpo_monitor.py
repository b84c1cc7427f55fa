from llmv_recipes.grpo.monitor import StallWatch


def step(cut_off, gradient):
    return {"completions/clipped_ratio": cut_off, "grad_norm": gradient}


def test_a_stall_must_last_and_an_evaluation_shows_it_at_once():
    watch = StallWatch(512)
    healthy_in_between = [step(1, 0), step(0.95, 0), step(0.5, 0), step(1, 0), step(1, 0.1), step(0, 0)]
    assert not any(map(watch.warnings, [{"eval/cut_off_share": 0.5}, *healthy_in_between]))
    [warning] = watch.warnings({"eval/cut_off_share": 1.0})
    assert "--max-new-tokens 512" in warning and not watch.warnings({"eval/cut_off_share": 1.0})
