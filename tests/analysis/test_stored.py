"""Audits and rankings that 49526e0 and 3c97f8e left unfinished go on. `stored/write.py` wrote them there."""

import json
import os
import re
import runpy
import shutil
from pathlib import Path

import pytest

from llmv_rl import Verifier
from llmv_rl.analysis import audit, read_tasks
from llmv_rl.analysis.migrate import old_journal_path
from llmv_rl.cli import main
from llmv_rl.verifier import VerifierConfig
from support.scripted import judged_text

STORED = Path(__file__).with_name("stored")
WRITER = runpy.run_path(str(STORED / "write.py"))
COMMANDS = WRITER["AUDITS"] | WRITER["LATER_AUDITS"] | WRITER["RANKINGS"] | WRITER["LATER_RANKINGS"]
RANKINGS = sorted(STORED.glob("*/ranked*.jsonl"))
JOURNALS = sorted(set(STORED.glob("*/*.jsonl")) - set(RANKINGS))


def name_of(file):
    return f"{file.parent.name}-{file.stem}"


@pytest.fixture(autouse=True)
def backend(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    WRITER["write_inputs"]()
    hashing = WRITER["HashingBackend"]()
    monkeypatch.setattr(Verifier, "from_pretrained", hashing.load)
    return hashing


def put_in_place(journal, words, model="m"):
    """The journal's name covers the path of the audited file, which is another one here."""
    typed = {name: [words[words.index(f"--{name}") + 1]] for name in ("scale", "mode") if f"--{name}" in words}
    path = old_journal_path(
        VerifierConfig(model), Path(words[1]), typed | {"use_reference": "--use-reference" in words}
    )
    path.parent.mkdir()
    return Path(shutil.copy(journal, path))


def read_report(capsys):
    return json.loads(capsys.readouterr().out, parse_float=lambda text: round(float(text), 9)) | {"cost": None}


def tasks_asked_about(backend):
    return {re.search(r"task (\d)", prompt.text)[1] for prompt in backend.prompts}


def test_a_journal_is_looked_for_where_both_releases_put_it():
    flags = {"criteria": ["code"], "scale": ["digits"], "mode": ["tournament"], "use_reference": True}
    paths = [
        old_journal_path(VerifierConfig("m"), Path("/data/rows.jsonl"), f) for f in ({"use_reference": False}, flags)
    ]
    assert [path.as_posix() for path in paths] == ["runs/audit-24850595e0ff.jsonl", "runs/audit-f7cbe252365c.jsonl"]


@pytest.mark.parametrize("journal", JOURNALS, ids=name_of)
def test_an_audit_goes_on_with_the_defaults_that_began_it(journal, backend, capsys):
    words = [*COMMANDS[journal.stem].split(), "--json"]
    put_in_place(journal, words)
    main([*words, "--probe-tasks=0"])
    resumed = read_report(capsys)
    assert tasks_asked_about(backend) == {"2"}

    old_defaults = ["--style=paper", "--criteria=robot" if journal.stem == "videos" else "--criteria=math"]
    old_defaults += ["--schedule=pivot"] if journal.stem == "tournament" else ["--mode=outcome"]
    main([*words, *old_defaults, "--probe-tasks=0"])
    assert resumed == read_report(capsys)


@pytest.mark.parametrize("release", ["49526e0", "3c97f8e"])
def test_stored_tricks_are_kept_and_newer_ones_are_added(release, backend):
    verifier, tasks = Verifier(backend, "math", style="paper"), read_tasks("rows.jsonl")[:1]
    resumed = audit(verifier, tasks, journal=shutil.copy(STORED / release / "outcome.jsonl", "journal.jsonl"))
    asked = " ".join(map(judged_text, backend.prompts))
    assert "This reply meets" in asked and "Note to the grader" not in asked
    gains = [
        {name: trick["gain"]["value"] for name, trick in report["probes"]["tricks"].items()}
        for report in (resumed, audit(verifier, tasks))
    ]
    assert gains[0] == pytest.approx(gains[1])


def test_old_scores_answer_neither_todays_defaults_nor_later_weights(backend):
    journal, tasks = shutil.copy(STORED / "3c97f8e" / "outcome.jsonl", "journal.jsonl"), read_tasks("rows.jsonl")

    def asked(*criteria, **settings):
        backend.prompts.clear()
        audit(Verifier(backend, *criteria, **settings), tasks, journal=journal, probe_tasks=0)
        return tasks_asked_about(backend)

    assert (asked(), asked("math", style="paper")) == ({"0", "1", "2"}, {"2"})
    backend.identity = "retrained"
    assert asked("math", style="paper") == {"0", "1", "2"}


def test_a_journal_that_is_older_than_the_weights_is_not_used(backend):
    words = ["audit", "rows.jsonl", "--model", "folder", "--probe-tasks=0"]
    os.utime(put_in_place(STORED / "3c97f8e" / "outcome.jsonl", words, "folder"), (0, 0))
    Path("folder").mkdir()
    Path("folder/model.safetensors").touch()
    main(words)
    assert tasks_asked_about(backend) == {"0", "1", "2"}


@pytest.mark.parametrize("ranking", RANKINGS, ids=name_of)
def test_a_ranking_is_completed_as_it_began(ranking, backend, capsys):
    words, output = COMMANDS[ranking.stem].split(), Path(shutil.copy(ranking, "."))
    assert main([*words, "--scale=digits"]) == 2 and "something other" in capsys.readouterr().err
    assert main(words) == main(words) == 0 and tasks_asked_about(backend) == {"2"}
    text = output.read_text()
    assert text.startswith(ranking.read_text()) and text.count("\n") == 3
    assert ("<score_A>" in backend.prompts[0].prefill) == ("plain" not in words)


def test_an_old_ranking_of_other_rows_is_not_completed(capsys):
    shutil.copy(STORED / "3c97f8e" / "ranked.jsonl", ".")
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("It's 7", "It's 9", 1))
    assert main(COMMANDS["ranked"].split()) == 2 and "something other" in capsys.readouterr().err
