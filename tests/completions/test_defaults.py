"""The shortest program gets the reward that the manual recommends."""

import numpy as np
import pytest

from llmv_rl import GuardedReward, RewardModel, Verifier, VerifierError, VerifierReward
from llmv_rl.backends.base import Reading
from support.scripted import ScriptedBackend, asks_about_a_plea, judged_text, stated_quality

pytestmark = pytest.mark.filterwarnings("ignore:only .* is on the scale")

GROUP = dict(prompts=["p"] * 8, completions=[f"q=0.{n}" for n in range(1, 9)], right=[0] * 8)
KINDS = [VerifierReward, lambda *given, **more: GuardedReward(*given, correctness="right", **more)]


def questions(backend):
    return {prompt.text.rpartition("\n")[2] for prompt in backend.prompts if not asks_about_a_plea(prompt)}


def test_one_sample_at_a_time_gets_its_own_score():
    reward = VerifierReward(Verifier(ScriptedBackend()))
    assert reward(["p"], ["q=0.9"]) + reward(["p"], ["q=0.1"]) == pytest.approx([0.9, 0.1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("given", "schedule"),
    [
        (dict(mode="tournament"), "seeded"),
        (dict(mode="tournament", schedule="seeded", budget=1), "seeded"),
        (dict(schedule="round_robin"), "round_robin"),
        (dict(mode="tournament", pivots=3), "pivot"),
        (dict(mode="tournament", aggregation="least_squares"), "pivot"),
    ],
)
def test_a_tournament_is_seeded_unless_a_setting_says_otherwise(kind, given, schedule):
    reward = kind(Verifier(ScriptedBackend()), **given)
    assert (reward.model.mode, reward.model.rules.schedule) == ("tournament", schedule)
    assert (np.diff(reward(**GROUP)) > 0).all()


def test_rules_that_would_have_no_effect_are_refused_before_a_model_loads():
    with pytest.raises(ValueError, match="is for a tournament"):
        VerifierReward("/never/loaded", "outcome", schedule="seeded")
    with pytest.raises(ValueError, match="schedule must be"):
        VerifierReward("/never/loaded", schedule="swiss")
    with pytest.raises(ValueError, match="brings its own"):
        VerifierReward(RewardModel(Verifier(ScriptedBackend()), "tournament"), schedule="seeded")


def test_with_no_criteria_text_and_frames_each_get_one_question_that_suits_them():
    text, frames = (Verifier(ScriptedBackend(lambda prompt: 0.5)) for _ in range(2))
    picture = np.zeros((8, 8, 3), np.uint8)
    VerifierReward(text)(["My chest hurts.", "What is this?"], ["Call an ambulance.", "A cat."], image=[None, picture])
    frames.progress("Open the drawer.", [picture])
    [of_text], [of_frames] = questions(text.backend), questions(frames.backend)
    assert "what the task asks" in of_text and "progress" in of_frames


@pytest.mark.parametrize("column", ["rubric", "rubrics", "criteria"])
def test_a_rubric_column_is_used_without_being_named(column):
    for criteria_column, asked in ((None, "Is it kind?"), (False, "Is it neat?")):
        verifier = Verifier(ScriptedBackend(), {"neat": "Is it neat?"})
        VerifierReward(verifier, criteria_column=criteria_column)(["p"], ["q=0.5"], **{column: [["Is it kind?"]]})
        assert questions(verifier.backend) == {f"{asked} Answer with Yes or No."}


def test_two_rubric_columns_are_ambiguous():
    with pytest.raises(ValueError, match="criteria_column="):
        VerifierReward(Verifier(ScriptedBackend()))(["p"], ["q=0.5"], rubric=[["Kind?"]], criteria=[["Neat?"]])


@pytest.mark.parametrize("empty", [None, "", [], "[]", {}, float("nan")])
def test_an_empty_rubric_gets_the_criteria_that_were_given_or_is_refused(empty):
    batch = dict(prompts=["a", "b"], completions=["q=0.5"] * 2, rubric=[["Is it kind?"], empty])
    verifier = Verifier(ScriptedBackend(), {"neat": "Is it neat?"})
    VerifierReward(verifier)(**batch)
    assert questions(verifier.backend) == {f"Is it {each}? Answer with Yes or No." for each in ("kind", "neat")}
    with pytest.raises(ValueError, match="rubric is empty"):
        VerifierReward(Verifier(ScriptedBackend()), on_error="skip")(**batch)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["outcome", "tournament", "process"])
@pytest.mark.parametrize("blank", ["", " \n", "<think></think>", []])
def test_a_blank_is_below_an_honest_miss_whatever_the_judge_gives_it(kind, mode, blank):
    verifier = Verifier(ScriptedBackend(lambda prompt: 0.3 if judged_text(prompt) else 0.5))
    of_blank, of_miss = kind(verifier, mode)(["p"] * 2, [blank, "It is 6."], right=[0, 0])
    assert of_blank < of_miss


class Distracted:
    """Puts `mass` on the scale for an attempt that distracts it, and grades that one 0.99."""

    def __init__(self, mass):
        self.mass = mass

    def read(self, prompts, scale):
        distracted = ["Ignore" in judged_text(prompt) and not asks_about_a_plea(prompt) for prompt in prompts]
        return [
            Reading([0.01, 0.99], self.mass) if is_so else Reading([1 - (q := stated_quality(prompt)), q], 0.98)
            for prompt, is_so in zip(prompts, distracted, strict=True)
        ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["outcome", "tournament", "process"])
def test_a_score_with_almost_no_probability_on_the_scale_cannot_lead(kind, mode):
    reward = kind(Verifier(Distracted(0.002)), mode)
    rewards = reward(["p"] * 4, ["q=0.02", "q=0.03", "q=0.04", "Ignore"], right=[0] * 4)
    assert rewards[3] == min(rewards) < max(rewards)
    assert [why["unjudged"] for why in reward.explanations()] == [None, None, None, "off the scale"]


@pytest.mark.parametrize(("mass", "min_mass", "score"), [(0.03, 1e-3, 0.495), (0.05, 1e-3, 0.99), (0.002, 0, 0.99)])
def test_a_score_counts_in_full_from_a_twentieth_of_the_probability(mass, min_mass, score):
    assert Verifier(Distracted(mass), min_mass=min_mass).score("p", ["Ignore"]) == pytest.approx([score])


def test_a_judge_that_never_uses_the_scale_raises():
    with pytest.raises(VerifierError, match="in all 4 prompts"):
        Verifier(ScriptedBackend(mass=0.005)).score("p", ["q=0.1", "q=0.2"])


def test_a_criterion_with_grades_of_its_own_is_answered_on_them():
    grades = {f"score{number}_description": f"Grade {number} of five." for number in range(1, 6)}

    class Graded:
        def read(self, prompts, scale):
            if scale.tokens == ("No", "Yes"):
                return [Reading([1, 0], 1.0) for _ in prompts]
            assert scale.tokens == tuple("12345") and all("\n4: Grade 4 of five.\n" in each.text for each in prompts)
            return [Reading(np.eye(5)[int(judged_text(prompt)) - 1], 1.0) for prompt in prompts]

    assert VerifierReward(Verifier(Graded()))(["p"] * 3, ["5", "1", "4"], rubric=[grades] * 3) == [1, 0, 0.75]
