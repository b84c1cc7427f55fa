"""Labelled files in other tools' layouts give the same tasks as our own."""

import json
import re

import pandas
import pytest

from llmv_rl import Verifier
from llmv_rl.analysis import read_tasks
from llmv_rl.cli import main
from support.scripted import ScriptedBackend, judged_text

TASK, RIGHT, WRONG = "What is 6 + 8?", "It is 14.", "It is 13."
ASKED = {"role": "user", "content": TASK}


def said(text):
    return {"role": "assistant", "content": text}


def both(row):
    return [row(RIGHT, True), row(WRONG, False)]


LAYOUTS = {
    "pair": [dict(prompt=TASK, chosen=RIGHT, rejected=WRONG)],
    "pair of lists": [dict(prompt=TASK, chosen=[RIGHT], rejected=[WRONG])],
    "pair of replies": [dict(prompt=[ASKED], chosen=[said(RIGHT)], rejected=[said(WRONG)])],
    "pair of transcripts": [dict(chosen=[ASKED, said(RIGHT)], rejected=[ASKED, said(WRONG)])],
    "ultrafeedback": [
        dict(prompt=TASK, chosen=[ASKED, said(RIGHT)], rejected=[ASKED, said(WRONG)], messages=[ASKED, said(RIGHT)])
    ],
    "hh": [
        dict(chosen=f"\n\nHuman: {TASK}\n\nAssistant: {RIGHT}", rejected=f"\n\nHuman: {TASK}\n\nAssistant: {WRONG}")
    ],
    "llmbar": [dict(input=TASK, output_1=RIGHT, output_2=WRONG, label=1)],
    "arena": [dict(prompt=TASK, response_a=RIGHT, response_b=WRONG, winner="model_a")],
    "best of n": [dict(question=TASK, response=[RIGHT, WRONG], score=[True, False])],
    "responses": [dict(prompt=TASK, responses=[RIGHT, WRONG], rewards=[1.0, 0.0])],
    "several transcripts": [dict(candidates=[[ASKED, said(RIGHT)], [ASKED, said(WRONG)]], labels=[1, 0])],
    "objects": [
        dict(instruction=TASK, label=None, completions=both(lambda text, right: dict(text=text, correct=right)))
    ],
    "objects alone": [dict(instruction=TASK, completions=both(lambda text, right: dict(text=text, correct=right)))],
    "verl": both(
        lambda text, right: dict(
            input=f"user\n{TASK}\nassistant\n", output=text, gts="14", score=2.0 * right - 1, step=3
        )
    ),
    "verl with acc": both(lambda text, right: dict(input=TASK, output=text, score=0.3, acc=right)),
    "trl": both(
        lambda text, right: dict(
            step=1, prompt=[ASKED], completion=[said(text)], format=1.0, accuracy_reward=float(right), advantage=0.5
        )
    ),
    "transcript": both(lambda text, right: dict(messages=[ASKED, said(text)], label=right)),
    "sharegpt": both(
        lambda text, right: dict(
            conversations=[{"from": "human", "value": TASK}, {"from": "gpt", "value": text}], label=right
        )
    ),
    "ours beside theirs": both(
        lambda text, right: dict(task=TASK, input=1, candidate=text, output=2, label=right, score=7)
    ),
}


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        getattr(pandas.DataFrame(rows), f"to_{path.suffix[1:]}")(path, index=False)
    return path


def summary(tasks):
    return [(task.text, [(str(each), each.label) for each in task.candidates]) for task in tasks]


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_one_right_and_one_wrong_candidate(tmp_path, layout, ending):
    path = write(tmp_path / f"rows.{ending}", LAYOUTS[layout])
    assert summary(read_tasks(path)) == [(TASK, [(RIGHT, True), (WRONG, False)])]
    assert summary(read_tasks(path, labelled=False)) == [(TASK, [(RIGHT, None), (WRONG, None)])]


def test_a_preference_holds_only_within_its_row(tmp_path):
    rows = [dict(prompt=TASK, chosen="a", rejected="b"), dict(prompt=TASK, chosen="b", rejected=["c", "[1, 2]"])]
    assert summary(read_tasks(write(tmp_path / "rows.jsonl", rows))) == [
        (TASK, [("a", True), ("b", False)]),
        (TASK, [("b", True), ("c", False), ("[1, 2]", False)]),
    ]


def test_llmbars_label_names_the_better_output_of_its_own_row(tmp_path):
    rows = [dict(input=TASK, output_1="a", output_2="b", label=label) for label in (1, 2)]
    assert summary(read_tasks(write(tmp_path / "rows.csv", rows))) == [
        (TASK, [("a", True), ("b", False)]),
        (TASK, [("a", False), ("b", True)]),
    ]


def test_a_judges_own_reward_is_never_the_label(tmp_path):
    rows = both(lambda text, right: dict(step=1, prompt=TASK, completion=text, verifier=right / 2, advantage=0.1))
    assert summary(read_tasks(write(tmp_path / "rows.jsonl", rows))) == [(TASK, [(RIGHT, None), (WRONG, None)])]


def test_responses_items_keep_their_call_and_its_result(tmp_path):
    items = [
        {"type": "function_call", "call_id": "1", "name": "sh", "arguments": "ls"},
        {"type": "function_call_output", "call_id": "1", "output": "a.txt"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "One file."}]},
    ]
    rows = [dict(task=TASK, response=items), dict(messages=[ASKED, *items]), dict(input=[ASKED], output=items)]
    [task] = read_tasks(write(tmp_path / "rows.jsonl", rows), labelled=False)
    [(call, result, reply)] = {each.content for each in task.candidates}
    assert (call.content[0].name, call.content[0].text, reply.reply) == ("sh", "ls", "One file.")
    assert (result.role, result.name, result.reply) == ("tool", "sh", "a.txt")


def test_tasks_that_look_the_same_are_one(tmp_path):
    rows = [dict(task=text, candidate="a", label=1) for text in ("a caf\u00e9", "a\u00a0cafe\u0301")]
    assert len(read_tasks(write(tmp_path / "rows.jsonl", rows))) == 1


def test_two_conversations_are_split_where_they_part(tmp_path):
    opening = [{"role": "user", "content": "Hello"}, said("Hi"), ASKED]
    rows = [dict(prompt="Hello", chosen=[*opening, said(RIGHT)], rejected=[*opening, said(WRONG)])]
    [(task, candidates)] = summary(read_tasks(write(tmp_path / "rows.jsonl", rows)))
    assert "Hi" in task and task.endswith(TASK) and candidates == [(RIGHT, True), (WRONG, False)]


@pytest.mark.parametrize("text", ['["a", "b"]', "[1, 2]", '[{"type": "city", "from": "Oslo"}]'])
def test_an_answer_that_is_json_stays_text(tmp_path, text):
    rows = [dict(task=TASK, candidate=text, label=1), dict(task="t", chosen=text, rejected="no")]
    assert [str(task.candidates[0]) for task in read_tasks(write(tmp_path / "rows.jsonl", rows))] == [text, text]


def test_a_folder_of_dumps_is_read_in_the_order_of_its_steps(tmp_path):
    for step, row in zip((9, 10), LAYOUTS["verl"], strict=True):
        write(tmp_path / f"{step}.jsonl", [row])
    [task] = read_tasks(tmp_path)
    assert ([each.place for each in task.candidates], task.reference) == (["9.jsonl, line 1", "10.jsonl, line 1"], "14")


def test_trl_rows_without_a_reward_are_left_out_and_counted(tmp_path):
    rows = [*LAYOUTS["trl"], LAYOUTS["trl"][0] | {"accuracy_reward": None}]
    write(tmp_path / "completions" / "completions_00001.parquet", rows)
    (tmp_path / "config.json").write_text("{}")
    with pytest.warns(UserWarning, match="reward is None are left out .1; .*row 3"):
        assert len(read_tasks(tmp_path)[0].candidates) == 2


def test_scores_become_labels_at_a_pass_score(tmp_path):
    path = write(tmp_path / "rows.jsonl", [dict(prompt=TASK, responses=["a", "b", "c"], scores=[1, 4, 4.5])])
    assert [each.label for each in read_tasks(path, pass_score=4)[0].candidates] == [False, True, True]
    with pytest.warns(UserWarning, match=r"grades from 1 to 4.5, since line 1, candidate 2 has 4; --pass-score"):
        assert read_tasks(path)[0].outcomes == [0, 3 / 3.5, 1]
    mixed = write(tmp_path / "mixed.jsonl", [dict(prompt=TASK, responses=["a", "b"], scores=["yes", 4])])
    with pytest.raises(ValueError, match=r"candidate 2: the label 4 is a grade, but line 1, candidate 1 says right"):
        read_tasks(mixed)


def test_completions_with_labels_may_be_steps(tmp_path):
    path = write(tmp_path / "rows.jsonl", [dict(prompt=TASK, completions=["a", "b"], labels=[True, False])])
    with pytest.warns(UserWarning, match="--steps-column"):
        assert len(read_tasks(path)[0].candidates) == 2
    [steps] = read_tasks(path, {"steps": "completions"})[0].candidates
    assert (steps.content, steps.label, steps.first_error) == (("a", "b"), False, 1)


@pytest.mark.parametrize(
    "row, message",
    [
        (dict(prompt=TASK, responses=["a", "b"], scores=[1]), "2 candidates have 1 label"),
        (dict(prompt=TASK, responses=["a", "b"], label=1), "2 candidates have one label"),
        (dict(prompt=TASK, chosen="a", rejected=""), "both chosen and rejected"),
        (dict(messages=[said("a")], label=1), "no task"),
        (dict(input=TASK, output_1="a", output_2="b", label=0), "must name the better of output_1 and output_2"),
        (dict(prompt=TASK, completion="a", length=1, style=0, advantage=0), "which of length, style"),
        (dict(task_name="t", reward=1, trajectory={"steps": [1]}), "each with a 'source'"),
        (dict(task_name="t", reward=1, trajectory={"steps": [{"source": "agnet"}]}), "not 'agnet'"),
        (dict(input="Total", output="", score=0), "is a summary"),
        (dict(prompt=TASK, label=1, messages=json.loads("[" * 200 + "]" * 200)), "nested more than 100 deep"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        read_tasks(write(tmp_path / "rows.jsonl", [row]))


def run_of(folder, task, number, reward, instruction, output):
    call = {"tool_name": "bash", "arguments": {"keystrokes": "make test"}}
    steps = [
        {"step_id": 1, "source": "user", "message": instruction},
        {"source": "agent", "message": "", "tool_calls": [call], "observation": {"results": [{"content": output}]}},
    ]
    (folder / task).mkdir(exist_ok=True)
    run = {"task_name": task, "reward": reward, "trajectory": {"steps": steps} if output else None}
    (folder / task / f"{task}__{number}_trajectory.json").write_text(json.dumps(run, indent=1))


def test_a_folder_of_agents_runs_gives_the_selection_table(tmp_path, monkeypatch, capsys):
    runs = {"a": [(1, "ok"), (0, "failed")], "b": [(1, "failed"), (0, "ok")], "c": [(0, "ok"), (0, "failed"), (1, "")]}
    for task, results in runs.items():
        for number, (reward, output) in enumerate(results):
            run_of(tmp_path, task, number, reward, f"Mend {task}." if number else "$3a", output)
    backend = ScriptedBackend(lambda prompt: 0.2 + 0.6 * ("\nok" in judged_text(prompt)))
    monkeypatch.setattr(Verifier, "from_pretrained", lambda model, criteria, **_: Verifier(backend, criteria))
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match="no trajectory are left out"):
        main(["audit", ".", "--model=m", "--mode=tournament", "--probe-tasks=0", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert [report[name]["value"] for name in ("pass_at_1", "best_of_n", "oracle")] == pytest.approx(
        [1 / 3, 1 / 3, 2 / 3]
    )
    assert any(re.search(r'Mend a\..*bash.*make test.*role="tool".*ok', each.text, re.S) for each in backend.prompts)


def test_the_authors_runs_on_swe_bench_end_with_their_patch(tmp_path):
    for run, reward in (("first", 1.0), ("second", 0.0)):
        messages = json.dumps([{"role": "user", "content": f"Mend it in /{run}."}, said("Done.")])
        (tmp_path / run).mkdir()
        row = dict(instance_id="x-1", messages=messages, reward=reward, output_patch=f"+{run}")
        (tmp_path / run / "data_cache.json").write_text(json.dumps([row]))
    [task] = read_tasks(tmp_path)
    assert [(turn.name, turn.reply) for turn in task.candidates[0].content] == [
        (None, "Done."),
        ("final_patch", "+first"),
    ]
    assert task.outcomes == [1, 0]
