from collections import Counter

import numpy as np
import pytest

from llmv_rl import RewardModel, Trajectory, Verifier
from llmv_rl.placebo import ShuffledRewardModel
from support.scripted import ScriptedBackend

QUALITIES = [0.1, 0.4, 0.6, 0.9]


def groups(count):
    return [[Trajectory(f"Task {index}", f"q={quality}") for quality in QUALITIES] for index in range(count)]


@pytest.mark.parametrize("mode", ["outcome", "tournament"])
@pytest.mark.slow
def test_each_group_keeps_its_scores_and_the_best_goes_to_anyone(mode):
    verifier = Verifier(ScriptedBackend(), "answer")
    true, shuffled = (kind(verifier, mode).evaluate(groups(400)) for kind in (RewardModel, ShuffledRewardModel))
    for ours, theirs in zip(shuffled, true, strict=True):
        assert sorted(ours.scores) == sorted(theirs.scores)
        np.testing.assert_array_equal(np.concatenate(ours.rewards), ours.scores)
    winners = Counter(int(result.scores.argmax()) for result in shuffled)
    assert [winners[place] for place in range(4)] == pytest.approx([100] * 4, abs=30)


def test_the_order_follows_the_seed_and_the_group_alone():
    def scores(batch, seed):
        model = ShuffledRewardModel(Verifier(ScriptedBackend(), "answer"), seed=seed)
        return [result.scores.tolist() for result in model.evaluate(batch)]

    assert scores(groups(6), seed=1)[3:] == scores(groups(6)[3:], seed=1)
    assert scores(groups(6), seed=1) != scores(groups(6), seed=2)


def test_steps_cannot_be_shuffled():
    with pytest.raises(ValueError, match="outcome or tournament"):
        ShuffledRewardModel(Verifier(ScriptedBackend()), "process")
