import json

import datasets
import pandas
import pytest

from llmv_envs.math.grading import is_correct
from llmv_envs.math.problems import Problem, generated_problems, load_problems

ROWS = [{"problem": 'Half of 1, "exactly";\nshow it', "answer": r"\frac{1}{2}"}, {"problem": "Zéro?", "answer": "0"}]
EXPECTED = [Problem(**row) for row in ROWS]
QUOTED = '"Half of 1, ""exactly"";\nshow it"'
LINES = [json.dumps(row) for row in ROWS]


def load(tmp_path, name, text):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_problems(str(tmp_path / name), "train")


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.jsonl", "\n".join(LINES)),
        ("a.JSONL", "\ufeff" + "\r\n\r\n".join(LINES).replace('"0"', "0").replace("problem", "Question")),
        ("a.json", "\n".join(LINES)),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.csv", f"problem,answer\n{QUOTED},\\frac{{1}}{{2}}\nZéro?,0\n"),
        (
            "a.csv",
            f"\ufeffMy problems;;\r\n;;\r\n Problem ;ANSWER;\r\n{QUOTED};\\frac{{1}}{{2}};\r\n;;\r\nZéro?;0;\r\n",
        ),
        (
            "a.tsv",
            f"id\tproblem\tsolution\n1\t{QUOTED}\t\\boxed{{1}}, no: \\boxed{{\\frac{{1}}{{2}}}}\n2\tZéro?\t$\\boxed 0$",
        ),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    loaded = load(tmp_path, name, text)
    assert (loaded.problems, loaded.unusable) == (EXPECTED, [])


def test_parquet_and_a_hub_dataset(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "data" / "train.parquet")
    assert load_problems(str(tmp_path / "data" / "train.parquet"), "train").problems == EXPECTED
    # The real loader, on a folder in the place of the Hub.
    for name in ("get_dataset_config_names", "load_dataset"):
        real = getattr(datasets, name)
        monkeypatch.setattr(datasets, name, lambda _, *rest, real=real, **kw: real(str(tmp_path / "data"), *rest, **kw))
    assert load_problems("owner/name", "train").problems == EXPECTED
    with pytest.raises(ValueError, match="from the Hub failed"):
        load_problems("owner/name", "test")


def test_unusable_rows_are_counted_and_named(tmp_path):
    bad = ['{"problem": "x", "answer": ""}', "{broken", "[1]", '{"answer": 1}', '{"problem": "x", "answer": [1, 2]}']
    loaded = load(tmp_path, "a.jsonl", "\n".join(LINES + bad))
    assert loaded.problems == EXPECTED
    assert [text.partition(" (")[0] for text in loaded.unusable] == [f"line {number}" for number in range(3, 8)]
    assert "5 unusable rows: line 3 (no answer)" in loaded.describe()
    assert load(tmp_path, "a.csv", "problem,answer\na,1\nb, c,2\n").unusable[0].startswith("row 3 (3 cells")


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.jsonl", '{"text": "x", "answer": 1}', "no column 'problem' or 'question' or 'prompt'; found text, answer"),
        ("a.csv", "problem;result\nx;1", "no column 'answer'.*found problem, result"),
        ("a.csv", "problem,answer,Answer\nx,1,2", "could both be answer"),
        ("a.csv", "problem,answer,answer\nx,1,2", "appears twice"),
        ("a.csv", 'problem,answer\n"x,1\ny,2\n', "row 2 has a broken quote"),
        ("a.csv", "problem,answer\né,1".encode("cp1252"), "save it as UTF-8"),
        ("a.json", "[{]", "line 1"),
        pytest.param("a.json", "[" * 100_000, "nested more than 100 deep", id="deep"),
        ("a.jsonl", "", "no usable problem"),
        ("a.parquet", "text", "a.parquet"),
        ("a.xlsx", "x", "must end in"),
    ],
)
def test_a_bad_file_gets_a_message_with_the_cause(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, name, text)


def test_generated_problems_are_held_out_and_right():
    train, test = (generated_problems(split).problems for split in ("train", "test"))
    assert len(test) >= 100 and not {each.problem for each in train} & {each.problem for each in test}
    sums = [each for each in test if each.problem.startswith("What is")]
    assert sums and all(is_correct(f"\\boxed{{{each.problem[8:-1]}}}", each.answer) for each in sums[:40])


def test_a_numeric_answer_is_written_out(tmp_path):
    assert load(tmp_path, "a.jsonl", '{"problem": "x", "answer": 0.00001}').problems[0].answer == "0.00001"


def test_numbers_from_a_spreadsheet_are_restored_or_named(tmp_path):
    good = {
        "1.5E+03": "1500",
        "\u22123": "-3",
        "\uff11\uff12": "12",
        "2\u00b2": "2\u00b2",
        "1, 5": "1, 5",
        "2e-1": "2e-1",
    }
    loaded = load(
        tmp_path, "a.csv", "problem;answer\n" + "".join(f"x;{a}\n" for a in [*good, "12,5", "3.5-", "#DIV/0!"])
    )
    assert [each.answer for each in loaded.problems] == list(good.values())
    assert len(loaded.unusable) == 3 and "12,5 is ambiguous" in loaded.unusable[0]


USER = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 6 + 8?"}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": USER, "reward_model": {"style": "rule", "ground_truth": "14"}},
        {"prompt": USER, "reward_model": {"ground_truth": '["14"]'}},
        {"prompt": "What is 6 + 8?", "solution": "14"},
        {"prompt": "Solve this: What is 6 + 8?", "problem": "What is 6 + 8?", "answer": 14},
        {"question": "What is 6 + 8?", "final_answer": ["14"], "solution": ["Add them.", "Count on."]},
        {"question": "What is 6 + 8?", "answer": "6 + 8 = <<6+8=14>>14\n#### 14"},
        {"question": "What is 6 + 8?", "solution": "Add them up.\nThe answer is: 14"},
        {"question": "What is 6 + 8?", "solution": r"It is \boxed{14}, as the \boxed{} shows."},
        {"Body": "What is", "Question": "6 + 8?", "Answer": "14"},
    ],
)
@pytest.mark.parametrize("ending", ["jsonl", "parquet", "csv"])
def test_the_layouts_of_public_sets(tmp_path, row, ending):
    path, frame = tmp_path / f"a.{ending}", pandas.DataFrame([row])
    frame.to_json(path, orient="records", lines=True) if ending == "jsonl" else getattr(frame, f"to_{ending}")(path)
    assert load_problems(str(path), "train").problems == [Problem("What is 6 + 8?", "14")]


def test_named_columns_replace_the_usual_ones(tmp_path):
    load(tmp_path, "a.jsonl", '{"input": "6 + 8?", "problem": 7, "answer": "B", "meta": {"target": 14}}')
    path = str(tmp_path / "a.jsonl")
    assert load_problems(path, "train", {"problem": "input", "answer": "meta.target"}).problems == [
        Problem("6 + 8?", "14")
    ]
    with pytest.raises(ValueError, match="no column 'gold'"):
        load_problems(path, "train", {"answer": "gold"})


@pytest.mark.parametrize(
    "line, cause",
    [
        ('{"problem": "Show it.", "answer": "proof"}', "the answer is proof"),
        ('{"problem": "Find n.", "answer": "notfound"}', "the answer is notfound"),
        ('{"problem": "Find n.", "solution": "We have n = 2"}', "no answer"),
        ('{"problem": "Find n.", "answer": "%s"}' % ("so we add them " * 4), "prose"),
        ('{"problem": "Find n.", "answer": 1.152921504606847e18}', "rounded"),
        (r'{"problem": "Half?", "answer": "\frac{1}{2}"}', "backslash twice"),
        (r'{"problem": "2+3?", "answer": "\boxed{5}"}', "backslash twice"),
        (r'{"problem": "What is $3 \times 2$?", "answer": "6"}', "backslash twice"),
        (json.dumps({"prompt": USER * 2, "answer": 1}), "one message"),
        pytest.param('{"problem": %s}' % ("[" * 500 + "]" * 500), "nested more than 100 deep", id="deep"),
        pytest.param('{"problem": ' + "[" * 100_000, "nested more than 100 deep", id="deeper"),
    ],
)
def test_a_row_without_a_real_answer_is_named(tmp_path, line, cause):
    loaded = load(tmp_path, "a.jsonl", "\n".join([*LINES, line]))
    assert loaded.problems == EXPECTED and loaded.unusable[0].startswith("line 3") and cause in loaded.unusable[0]


@pytest.mark.parametrize(
    "text, answers, named",
    [
        ("problem;answer\na;1.234,5\nb;25.000\nc;42", ["42"], [2, 3]),
        ("problem\tanswer\na\t1.234,5\nb\t25.000\nc\t42", ["42"], [2, 3]),
        ("problem;answer\na;0.5\nb;3.142", ["0.5", "3.142"], []),
        ("problem;answer\na;1\xa0234,5\nb;25\xa0000", ["25000"], [2]),
        ("problem,answer\na,02-Jan\nb,3/4/2026\nc,1.1259E+15\nd,03:04:00\ne,3/4", ["3/4"], [2, 3, 4, 5]),
        ("problem,answer\na,5\nb,8\nTotal,13", ["5", "8"], [4]),
        ("problem,answer,level\n1000+250?,1,250\nIf x=2, what is x+1?,3\n2+3?,5,1", ["5"], [2, 3]),
        ("problem,answer,id\na,1,9\nb,2,99\nc,3,100", ["1", "2", "3"], []),
    ],
)
def test_rows_that_a_spreadsheet_or_a_missing_quote_changed_are_named(tmp_path, text, answers, named):
    loaded = load(tmp_path, "a.csv", text)
    assert [each.answer for each in loaded.problems] == answers
    assert [int(each.split()[1]) for each in loaded.unusable] == named
