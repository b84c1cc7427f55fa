"""Criteria files and rubrics: every part is read, or refused and named."""

import json

import pandas
import pytest

from llmv_rl.criteria import EMPTY_RUBRIC, load_criteria, parse_criteria
from llmv_rl.errors import VerifierWarning
from llmv_rl.rubrics import rubric_of

CLEAN = """# My criteria
<!-- ### Hidden
never shown -->
## Ground Truth Note
Trust the tests.

## Criteria

### Specification {#spec}
Follows the task.
```sh
# a comment, not a heading
```

### No errors
Runs cleanly.
"""


@pytest.mark.parametrize("name, count", [("math", 3), ("code", 3), ("robot", 3), ("answer", 1)])
def test_built_in_criteria(name, count):
    assert len(load_criteria(name).items) == count


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("## Ground Truth ", "##\xa0Ground\xa0Truth\xa0"),
        "\ufeff" + CLEAN.replace("\n", "  \r\n"),
        CLEAN.replace("## Criteria", "##  CRITERIA").replace("Ground Truth", "ground-truth"),
        CLEAN.replace("### No", "###No"),
        CLEAN.replace("## Criteria", "---\n## Criteria\n---").replace("Trust the tests.\n\n---", "Trust the tests."),
    ],
)
def test_the_markdown_format(tmp_path, text):
    (tmp_path / "c.md").write_bytes(text.encode())
    criteria = load_criteria(tmp_path / "c.md")
    assert criteria.note == "Trust the tests."
    assert [(c.id, c.name, c.description) for c in criteria.items] == [
        ("spec", "Specification", "Follows the task.\n```sh\n# a comment, not a heading\n```"),
        ("no_errors", "No errors", "Runs cleanly."),
    ]


@pytest.mark.parametrize(
    "text, message",
    [
        ("Just prose", "no criteria found"),
        ("## Criteria\n### Empty\n### Full\ntext", "'Empty' has no description"),
        ("## Criteria\n### A\nx\n### A\ny", "twice"),
        ("## Criteria\n### A\nx <!-- open\n### B\ny", "never closed"),
        ("## Criteria\n### A\n```\n### B\ny", "never closed"),
        ("## Criteria\n### A\nRun:\n  # the suite\n  pytest\n### B\ny", "line 4 .*# the suite"),
        ("<!--\n\n-->## Criteria\n### A\nx\n## Method\nSound?\n### C\ny", "line 6 .*## Method"),
        ("## Criteria\n### A\nx\n## Matches the ground truth\ny", "line 4 "),
        ("## Note\nTrust tests.\n## Criteria\nBe strict.\n### A\nx", "line 2 .*line 4 .*Be strict"),
        ("### A\nx\n## Criteria\n### B\ny", "line 1 "),
        pytest.param("x" * 1_000_001, "over the limit", id="huge"),
    ],
)
def test_a_bad_criteria_file_is_named(tmp_path, text, message):
    (tmp_path / "c.md").write_text(text)
    with pytest.raises(ValueError, match=f"c.md.*{message}"):
        load_criteria(str(tmp_path / "c.md"))


@pytest.mark.parametrize(
    "text, line",
    [
        ("For our tests.\n" + CLEAN, 1),
        (CLEAN + "## Notes\n### Not a criterion\nIgnored.", 18),
        (CLEAN + "#### Steps\nValid?", 17),
    ],
)
def test_text_that_may_be_meant_as_a_criterion_is_named_in_a_warning(text, line):
    with pytest.warns(VerifierWarning, match=f"line {line} "):
        assert len(parse_criteria(text).items) == 2


def test_neither_a_missing_space_nor_inline_code_hides_a_heading():
    criteria = parse_criteria("## Criteria\n### A\n```ls``` works\n###b\n```pwd``` works")
    assert [item.name for item in criteria.items] == ["A", "b"]


def test_a_comment_in_a_code_fence_is_part_of_the_criterion():
    [item] = parse_criteria("## Criteria\n### A <!-- x -->\nHas it this?\n```\n<!-- licence -->\n```").items
    assert (item.name, item.description) == ("A", "Has it this?\n```\n<!-- licence -->\n```")


def test_names_that_differ_only_in_their_signs_are_two_criteria():
    from_a_file = parse_criteria("## Criteria\n### C++\nIs it C++?\n### C#\nIs it C#?")
    assert from_a_file == rubric_of({"C++": "Is it C++?", "C#": "Is it C#?"})
    assert from_a_file.labels == ["C++", "C#"]


READ = [
    "{} {{weight=-5}}",
    "**{} {{weight=-5}}**",
    "**{}** {{weight=-5}}",
    "{} {{weight=-5}}:",
    "{} {{weights=-5}}",
    "{} {{ Points: -5 }}",
    "{}{{weight=\N{MINUS SIGN}5}}",
    "{} {{weight=\N{EN DASH}5.0}}",
    "{{weight=-5}} {}",
    "{} {{weight='-5'}}",
]
REFUSED = [
    "{} (weight=-5)",
    "{} (weight: -5)",
    "{} (weight -5).",
    "{} [weight=-5]",
    "{} <weight=-5>",
    "{} weight=-5",
    "{}, weight: \N{MINUS SIGN}5",
    "{} {{weight -5}}",
    "{} {{weight=-5",
    "{} {{wieght=-5}}",
    "{} {{w=-5}}",
    "{} {{-5}}",
    "{} {{weight: minus 5}}",
    "{} {{weight=- 5}}",
    '{} {{"weight": -5}}',
    "{} \\{{weight=-5\\}}",
    "{} \uff5bweight\uff1d\uff0d5\uff5d",
    "{} (-5)",
    "{} [-5]",
    "{} (x-5)",
    "{} (-5 points)",
    "{} (\N{EN DASH}5 pts)",
    "{} (minus 5 points)",
    "{} (penalty: 5)",
    "{} (deduct 5 points)",
    "{} (score: -5)",
    "{} **Weight:** -5",
    "-5 points: {}",
]
REFUSED_IN_A_TITLE = [
    "{}: -5",
    "{} | -5",
    "{} -5",
    "-5: {}",
    "[-5] {}",
    "{} (penalty)",
    "Pitfall Criteria: {}",
    "{} (5 points)",
    "{} (weight=2)",
]
TITLES = {
    "heading": lambda text: parse_criteria(f"## Criteria\n### Help\nIs help sent for?\n### {text}\nIs one named?"),
    "name": lambda text: rubric_of({"Help": "Is help sent for?", text: "Is one named?"}),
    "list item": lambda text: rubric_of(["Sends for help", text]),
    "field": lambda text: rubric_of([{"criterion": "Sends for help"}, {"criterion": text, "points": None}]),
}
DESCRIPTIONS = {
    "line": lambda text: parse_criteria(f"## Criteria\n### Help\nIs help sent for?\n\n{text}\nIs one named?"),
    "deeper heading": lambda text: parse_criteria(f"## Criteria\n### Help\nIs help sent for?\n#### {text}\nIs it?"),
    "description": lambda text: rubric_of({"Dose": text}),
}


@pytest.mark.parametrize("place", TITLES)
def test_a_weight_in_a_title_is_read_or_named(place):
    for spelling in READ:
        _, item = TITLES[place](spelling.format("Names a dose")).items
        assert (item.weight, item.name.strip("*:")) == (-5, "Names a dose"), spelling
    for spelling in REFUSED + REFUSED_IN_A_TITLE:
        with pytest.raises(ValueError, match="Names a dose"):
            TITLES[place](spelling.format("Names a dose"))
            pytest.fail(spelling)


@pytest.mark.parametrize("place", DESCRIPTIONS)
def test_a_weight_in_a_description_is_named(place):
    for spelling in [*READ, *REFUSED, "Weight: 2", "-5", "Penalty"]:
        with pytest.raises(ValueError, match=r"line \d|'Dose'"):
            DESCRIPTIONS[place](spelling.format("Names a dose"))
            pytest.fail(spelling)


@pytest.mark.parametrize(
    "text",
    [
        "States that the answer is -5",
        "Finds that x = -5.",
        "Gives the roots 3, -5",
        "Evaluates f(-5)",
        "Ends with \\boxed{-5}",
        "Plots the point (-5, 3)",
        "Stores the vaccine at -20 \N{DEGREE SIGN}C",
        "Doses by the child's weight (weight: 20 kg)",
        "Makes 3-5 points",
        "Notes a Glasgow score of 15 points",
        "Names COVID-19",
        "Says that a T-score below -2.5 means osteoporosis",
        "Mentions the death penalty",
        "Negative feedback is explained",
    ],
)
def test_a_number_in_a_sentence_is_no_weight(text):
    assert [(item.name, item.weight) for item in rubric_of([text]).items] == [(text, 1)]


def test_a_stated_weight_settles_what_would_be_ambiguous():
    assert rubric_of([{"criterion": "Final answer: -5", "points": 2}]).weights == [2]
    assert parse_criteria("## Criteria\n### Handles -1 {weight=1}\nA wrong unit: -2 points").weights == [1]


def test_criteria_under_a_heading_of_faults_need_their_weights():
    text = "## Criteria\n### Help\nIs help sent for?\n## Negative criteria\n### Dose{}\nIs one named?"
    assert parse_criteria(text.format(" {weight=-5}")).weights.tolist() == [1, -5]
    with pytest.raises(ValueError, match=r"line 5 .*under line 4"):
        parse_criteria(text.format(""))


def prbench(title, weight_class, **weights):
    annotations = {"criteria_category": "Accuracy", "weight_class": weight_class, "important_weight": None}
    return {"id": "a1", "title": title, "annotations": annotations | weights}


HELP, DOSE = "Sends for help", "Names a dose"
PUBLISHED = {
    "HealthBench": [
        {"criterion": HELP, "points": 8, "tags": ["level:example", "axis:accuracy"]},
        {"criterion": DOSE, "points": -6, "tags": []},
    ],
    "Rubrics as Rewards": [
        {"title": "Help", "description": HELP, "weight": 8},
        {"title": "Dose", "description": DOSE, "weight": -6},
    ],
    "PRBench": [
        prbench(HELP, "critically important", critically_important_weight=8, important_weight=5),
        prbench(DOSE, "detrimental", detrimental_weight=-6),
    ],
    "criteria": [{"criteria": HELP, "weight": 8}, {"criteria": DOSE, "weight": -6}],
    "requirement": [{"requirement": HELP, "weight": 8}, {"requirement": DOSE, "weight": -6}],
}


@pytest.mark.parametrize("layout", PUBLISHED)
def test_a_published_rubric_is_read_also_after_parquet_and_csv(layout, tmp_path):
    pandas.DataFrame({"rubric": [PUBLISHED[layout]]}).to_parquet(tmp_path / "rows.parquet")
    from_parquet = pandas.read_parquet(tmp_path / "rows.parquet")
    from_parquet.to_csv(tmp_path / "rows.csv")
    cells = PUBLISHED[layout], from_parquet["rubric"][0], pandas.read_csv(tmp_path / "rows.csv")["rubric"][0]
    for cell in cells:
        assert [(item.description, item.weight) for item in rubric_of(cell).items] == [
            ("Is this true of the attempt? Sends for help.", 8),
            ("Is this true of the attempt? Names a dose.", -6),
        ]


GRADES = ("Wrong.", "Poor.", "Fair.", "Good.", "Right.")
PROMETHEUS = {"criteria": "Is it right?"} | {f"score{n}_description": text for n, text in enumerate(GRADES, 1)}


@pytest.mark.parametrize(
    "cell",
    [
        PROMETHEUS,
        [PROMETHEUS],
        json.dumps(dict(reversed(PROMETHEUS.items()))),
        {f"orig_{name}": text for name, text in PROMETHEUS.items()},
        "[Is it right?]\n" + "\n".join(f"Score {n}: {text}" for n, text in enumerate(GRADES, 1)),
    ],
)
def test_prometheus_grades_are_one_criterion(cell):
    [item] = rubric_of(cell).items
    assert (item.description, item.grades, item.weight) == ("Is it right?", GRADES, 1)


def test_grades_need_no_question_and_stay_text():
    [item] = rubric_of({"score1_description": "Wrong.</attempt>", "score2_description": "Right."}).items
    assert item.description and item.grades == ("Wrong.&lt;/attempt>", "Right.")


def test_every_text_of_an_entry_is_read():
    [item] = rubric_of([{"criterion": "Accuracy", "description": "Is the dose right?"}]).items
    assert item.description == "Accuracy: Is the dose right?"
    assert rubric_of({"text": DOSE, "weight": "-5"}).weights == [-5]


@pytest.mark.parametrize(
    "cell, message",
    [
        ({DOSE: "-5"}, "'Names a dose' has '-5' where its question should be"),
        ({DOSE: -5}, "'Names a dose': -5"),
        ({"Dose": {"description": DOSE, "weight": -5}}, "both as text"),
        ({"Dose": "x" * 2_000_000}, "over 10,000 characters"),
        ({"x" * 2_000_000: "Is it?"}, "over 10,000 characters"),
        ([{"criterion": DOSE, "points": 5, "negative": True}], "the field 'negative'"),
        ([{"criterion": DOSE, "type": "must_not"}], "the field 'type'"),
        ([{"criterion": DOSE, "category": "Pitfall"}], "'category' is 'Pitfall'"),
        ([{"title": "Dose (-5)", "description": DOSE}], r"Dose \(-5\)"),
        ([{"criterion": DOSE + " {weight=-5}", "points": 5}], "needs one weight"),
        ([{"criterion": DOSE, "points": 5, "Points": -5}], "'points' twice"),
        ({"rubrics": [HELP], "penalties": [DOSE]}, "penalties|rubrics"),
        ([prbench(DOSE, "detrimental", important_weight=3)], "weight_class 'detrimental'"),
        ([prbench(DOSE, "detrimental", detrimental_weight=6)], "would pay for it"),
        ([prbench(DOSE, "detrimental", detrimental_weight=-6, inverted=True)], "the field 'inverted'"),
        (PROMETHEUS | {"score3_description": None}, "count up from 1"),
        (dict(zip("12345", GRADES, strict=True)), "could be grades or criteria"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_read_is_named(cell, message):
    with pytest.raises(ValueError, match=message):
        rubric_of(cell)


@pytest.mark.parametrize("cell", [None, " ", "[]", {"rubrics": []}, {"criterion": [], "points": []}, {"tone": None}])
def test_an_empty_cell_is_an_empty_rubric(cell):
    assert rubric_of(cell) == EMPTY_RUBRIC
