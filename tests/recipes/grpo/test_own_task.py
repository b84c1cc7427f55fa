"""The GRPO recipe on a task of the user's, and what it saves for `llmv inspect`."""

import json
import sys
from collections import Counter

import numpy as np
import pytest
from safetensors.torch import load_file

from llmv_recipes import grpo_math
from llmv_recipes.grpo import own_task
from llmv_rl.analysis import read_tasks
from llmv_rl.cli import main
from support.launch import metrics
from support.scripted_policy import saved_policy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:only .* is on the scale")]

TASK = '''
import asyncio

calls, NUMBER = [], 7

def has_word(completions, word, notes, completion_ids, **_):
    assert all(each in ({"a": 1}, {"b": 2.5}, 5) and type(each) is not float for each in notes)
    assert all(0 not in ids for ids in completion_ids)
    calls.append(len(completions))
    return [float(each in messages[-1]["content"]) for messages, each in zip(completions, word)]

async def has_word_later(**batch):
    await asyncio.sleep(0)
    return has_word(**batch)

def look_up(name: str) -> str:
    """Look a name up.

    Args:
        name: The name.
    """
    return "found " + name

class Shelf:
    def reset(self, word, **_):
        self.word, self.opened = word, False

    def open(self) -> str:
        """Open the shelf."""
        self.opened = True
        return self.word

def narrow(completions):
    return [0.0]

def was_opened(environments, **_):
    return [float(each.opened) for each in environments]
'''


def rows_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def merge(folder):
    grpo_math.main(["--export=run", "--output-dir=merged"])
    before, after = (load_file(folder / each / "model.safetensors") for each in ("model", "merged"))
    assert before.keys() == after.keys() and not all(before[name].equal(after[name]) for name in before)


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_task", raising=False)
    own_task._import_named.cache_clear()
    (tmp_path / "my_task.py").write_text(TASK)
    for name, numbers in {"train": range(4), "test": range(4, 7)}.items():
        notes = {"a": 1}, {"b": 2.5}, 5
        rubrics = ["Is brief", "Is kind"], [{"criterion": "Is rude", "points": -2}]
        rows = [
            {"Question": f"Say cat {n}", "word": "cat", "rubric": rubrics[n % 2], "notes": notes[n % 3]}
            for n in numbers
        ]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def build(*more, reply=lambda row, _: f"{'dog' if row % 2 else 'cat'}\n\n{10**row}"):
        small = "--group-size 4 --groups-per-step 1 --max-steps 2 --eval-size 3 --min-mass 0 --max-new-tokens 160"
        data = "--train-data train.jsonl --eval-data test.jsonl --output-dir run --threads 1 --save-rollouts"
        model = saved_policy(tmp_path / "model", monkeypatch, reply)
        return ["--preset=smoke", f"--model={model}", *f"{small} {data}".split(), *more]

    return build


@pytest.mark.parametrize(
    ("name", "mode"), [("my_task:has_word", "tournament"), ("./my_task.py:has_word_later", "process")]
)
def test_an_own_reward_runs_once_a_step_and_its_rollouts_explain_themselves(flags, tmp_path, name, mode):
    arguments = flags(f"--reward={name}", f"--mode={mode}", "--criteria-column=rubric", "--evidence-column=notes")
    grpo_math.main(arguments)
    assert sys.modules["my_task"].calls == [3, 4, 4, 3]
    logged, rows = metrics(tmp_path / "run"), rows_in(tmp_path / "run" / "rollouts.jsonl")
    assert logged[-1]["rewards/correct/mean"] == 0.5 and logged[-1]["eval/accuracy"] == pytest.approx(2 / 3)
    assert [row["label"] for row in rows] == [1, 0] * 4 and "Say cat" in str(rows[0]["prompt"])
    for group in (rows[:4], rows[4:]):
        rewards = np.array([row["reward"] for row in group])
        assert rewards == pytest.approx([row["verifier"]["reward"] for row in group], abs=1e-6)
        assert [row["advantage"] for row in group] == pytest.approx(rewards - rewards.mean(), abs=1e-5)
        assert all(len(row["verifier"]["steps"]) == 2 * (mode == "process") for row in group)
    held_out = rows_in(tmp_path / "run" / "eval_rollouts.jsonl")
    assert Counter(row["step"] for row in held_out) == {0: 3, 2: 3}
    assert {name for row in rows + held_out for name in row["verifier"]["criteria"]} == {
        "Is brief",
        "Is kind",
        "Is rude",
    }
    assert sum(len(task.candidates) for task in read_tasks(tmp_path / "run" / "rollouts.jsonl")) == 8
    (tmp_path / "my_task.py").write_text(f"{TASK}# Mended.")
    with pytest.raises(SystemExit, match="2"):
        grpo_math.main(arguments)
    assert main(["inspect", "run"]) == 0 and "Is rude" in (tmp_path / "run" / "inspect.html").read_text()


@pytest.mark.parametrize("mode", ["outcome", "process"])
def test_the_verifier_may_be_the_only_reward_and_the_adapter_is_evaluated_again(flags, tmp_path, mode):
    wandb = mode == "outcome"
    grpo_math.main(flags("--reward=none", f"--mode={mode}", "--criteria-column=rubric", f"--wandb={wandb}"))
    last = metrics(tmp_path / "run")[-1]
    assert last["grad_norm"] > 0 and 0 < last["eval/verifier_score"] < 1 and "eval/accuracy" not in last
    if wandb:
        [table] = (json.loads(each.read_text()) for each in tmp_path.glob("**/files/**/rollouts*.table.json"))
        assert {"candidate", "advantage", "criteria"} <= set(table["columns"]) and len(table["data"]) == 8 + 3
    assert last["verifier/hacking_alarm"] == 0  # Only a guard logs it where there is no checker.
    assert last["eval/verifier_tokens"] > 0 and main(["report", "run"]) == 0
    merge(tmp_path)
    grpo_math.main(["--evaluate=run", "--output-dir=again"])
    assert json.loads((tmp_path / "again" / "evaluation.json").read_text())["eval/verifier_score"] == pytest.approx(
        last["eval/verifier_score"]
    )


def test_a_referee_corrects_the_judge_and_its_best_adapter_is_kept_through_a_resume(flags, tmp_path, monkeypatch):
    def reply(row, _):
        return f"{'dog' if row % 2 else 'cat'} {row}"

    arguments = flags("--reward=none", "--referee=model", "--referee-share=1", "--eval-every=1", reply=reply)
    grpo_math.main([*arguments, "--max-steps=1"])
    run = tmp_path / "run"
    first, last = metrics(run)
    assert last["verifier/referee_groups"] == 1 and 0 < last["eval/referee_score"] == first["eval/referee_score"] < 1
    assert all(row["verifier"]["referee_score"] is not None for row in rows_in(run / "rollouts.jsonl"))
    assert json.loads((run / "best" / "best.json").read_text())["step"] == 0

    scores = iter([0.99, 0.98])  # The policy is scripted, so only a change of referee can move its held-out score.
    evaluate = grpo_math.Evaluator.__call__
    with monkeypatch.context() as patch:
        patch.setattr(grpo_math.Evaluator, "__call__", lambda *a: evaluate(*a) | {"eval/referee_score": next(scores)})
        grpo_math.main([*arguments, "--max-steps=3"])
    assert metrics(run)[2]["verifier/referee_low"] < metrics(run)[2]["verifier/referee_high"]  # It has both groups.
    assert json.loads((run / "summary.json").read_text())["best_step"] == 2
    best, second = (load_file(run / name / "adapter_model.safetensors") for name in ("best", "checkpoint-2"))
    assert all(best[name].equal(second[name]) for name in second)

    grpo_math.main(["--evaluate=run", "--output-dir=again"])
    again = json.loads((tmp_path / "again" / "evaluation.json").read_text())
    assert (again["step"], again["eval/referee_score"]) == (2, pytest.approx(first["eval/referee_score"]))


def test_tools_and_an_environment_are_played_in_training_and_in_evaluation(flags, tmp_path):
    def reply(row, context):
        if "<tool_response>" in context or row % 2:
            return "Done."
        return '<tool_call>\n{"name": "open", "arguments": {}}\n</tool_call>'

    named = (
        "--reward=my_task:was_opened",
        "--tools=my_task:look_up",
        "--environment=my_task:Shelf",
    )
    grpo_math.main(flags(*named, "--mode=outcome", "--eval-batch-size=2", "--max-steps=1", reply=reply))
    last = metrics(tmp_path / "run")[-1]
    assert (last["rewards/correct/mean"], last["eval/accuracy"]) == (0.5, pytest.approx(2 / 3))
    for name in ("rollouts.jsonl", "eval_rollouts.jsonl"):
        row = rows_in(tmp_path / "run" / name)[0]
        assert [message["role"] for message in row["completion"]] == ["assistant", "tool", "assistant"]
        assert set(row["verifier"]["criteria"]) <= {"Is brief", "Is kind", "Is rude"}  # The column needs no flag.
        assert all("Open the shelf." in str(each) for each in (row["prompt"], row["verifier"]["prompts"]))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--reward=my_task", "must be like"),
        ("--reward=my_task.has_word", "must be like"),
        ("--reward=nowhere:f", "No module named 'nowhere'"),
        ("--reward=broken:f", "SyntaxError"),
        ("--reward=json.py:loads", "is missing"),
        ("--reward=my_task:absent", "has no 'absent'"),
        ("--tools=my_task:NUMBER", "not int"),
        ("--tools=my_task:narrow", "docstring"),
        ("--reward=my_task:narrow", "**kwargs"),
        ("--reward=my_task:was_opened", "'environments'"),
        ("--criteria-column=rubric", "need --reward"),
        ("--reward=none --beta=0", "only the verifier"),
        ("--reward=none --referee=model --guard=false", "add --referee-share 0"),
        ("--reward=none --referee-url=http://127.0.0.1:1", "needs --referee"),
        ("--reward=none --criteria-column=word", "must be a list"),
        ("--reward=none --criteria-column=lost", "'lost'"),
        ("--reward=none --eval-data=generated", "give both"),
    ],
)
def test_a_wrong_name_gets_one_line_and_writes_nothing(flags, tmp_path, capsys, flag, message):
    (tmp_path / "broken.py").write_text("def f(:")
    arguments = flags(*flag.split())
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        grpo_math.main(arguments)
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "run" / "config.json").exists()
