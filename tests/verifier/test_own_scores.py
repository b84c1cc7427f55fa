"""The writer's own score leaves an analysis, and nothing else does."""

import pytest

from llmv_rl.backends.base import Analysis
from support.scripted import ScriptedBackend, paper_verifier


def kept(text, scale="letters", **settings):
    class Analyst:
        identity = "analyst"

        def analyse(self, prompts, max_tokens, seeds):
            return [Analysis(text) for _ in prompts]

    backend = ScriptedBackend(lambda prompt: 0.5)
    paper_verifier(backend, "answer", scale=scale, reasoning_tokens=9, analyst=Analyst(), **settings).score(
        "task", ["x"]
    )
    return backend.prompts[0].prefill.rpartition("<score>")[0].removesuffix("\n\n")


FORMS = [
    *("Score: X", "score:X", "**Score:** X", "**Score: X**", "Score: **X**.", "### Score\nX", "SCORE - X", "Score = X"),
    *("Final score: X (best)", "- Overall rating: X", "Grade: `X`", "Verdict: X", "Score: [X]", "Score:\n\nX"),
    *("The score is X.", "Therefore, my final score is **X**.", "I would give it a score of X.", "I'd rate this a X."),
    *("This attempt deserves a grade of X.", "X", "**X**", "\\boxed{X}", "Score: $\\boxed{X}$", "[[X]]", "Score X"),
    *("Score_A: X\nScore_B: X", "Attempt A: X\nAttempt B: X", "Score for attempt A: X, Score for attempt B: X"),
    *("Score: 8/10", "Score: 85", "Rating: 4 out of 5", "Score: X\r\n", "Score: X\n<score>X</score>", "Score\uff1aX"),
]


@pytest.mark.parametrize(("scale", "token"), [("letters", "A"), ("digits", "7"), ("yes_no", "Yes")])
def test_a_verdict_at_the_end_goes_in_any_usual_form(scale, token):
    left = {form: kept(f"It adds up.\n\n{form.replace('X', token)}", scale) for form in FORMS}
    assert {form: text for form, text in left.items() if text != "It adds up."} == {}


@pytest.mark.parametrize(
    ("written", "left"),
    [
        ("It adds up. Score: A", "It adds up."),
        ("Score: T\nIt does not add up.", "It does not add up."),
        ("<think>Maybe score: B. No.</think> Right.", "Maybe  No. Right."),
        ("Right, so the score is B because it adds up.", "Right,  because it adds up."),
        ('{"why": "right", "score": "A"}', '{"why": "right",'),
        ("It adds up.\nAnswer: A", "It adds up."),
    ],
)
def test_a_verdict_goes_from_the_middle_too(written, left):
    assert kept(written) == left


@pytest.mark.parametrize("scale", ["letters", "digits", "yes_no"])
def test_an_analysis_without_one_stays_exactly_as_it_is(scale):
    analyses = [
        "Score: A careful reading shows no error.",
        "Score: I cannot tell yet.",
        "The score is 3 > 2, as the attempt says.",
        "Her test score: 7. The mean score is 8, so the sum is right.",
        "The final score is 7. The attempt found that too.",
        "It sets\n    score = 5\nand returns it.",
        "The answer is A, as the attempt says. Attempt A is right, and attempt B is not.",
        "I rate A and B equally.  \n\n\nBoth give 7",
        "Step 1:\n7\nStep 2: it checks \\boxed{7}.",
        "Tom gets 5. I give 3 apples to Ann. It returns [[1]] as it should.",
        "Verdict: No error was found.",
        "Score: 7 + 5 = 12 points in the first half.",
        "The final answer: 7",
        "It ends with this line:\nA: 7",
    ]
    assert [kept(each, scale) for each in analyses] == analyses
