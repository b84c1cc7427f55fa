import json
import subprocess
import sys

import pytest

from llmv_recipes.runs.folder import RunFolder


@pytest.fixture
def open_folder(tmp_path):
    return lambda: RunFolder(tmp_path / "run", "toy", {"seed": 0})


def test_a_second_run_is_refused_whenever_it_began_and_changes_nothing(open_folder):
    first, at_the_same_time, slow_to_load = open_folder(), open_folder(), open_folder()
    with first:
        first.start()
        first.log(1, {"loss": 1.0})
        for second in (at_the_same_time.start, open_folder):
            with pytest.raises(ValueError, match="another run is writing to"):
                second()
    with pytest.raises(ValueError, match="while this one was starting"):
        slow_to_load.start()
    with open_folder() as later:
        later.start(1)
        assert later.metrics() == [{"step": 1, "loss": 1.0}]


def test_a_killed_run_leaves_no_lock(open_folder, tmp_path):
    holds = "import sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holds, tmp_path / "run" / ".lock"], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(ValueError, match="another run"):
            open_folder()
        other.kill()
    open_folder().start()


@pytest.mark.parametrize(
    "damage", [b'{"step": 2, "lo', b"\0\0\xff", b"[2]", b'{"loss": 2}', b'{"step": "2"}', b"[" * 9999], ids=len
)
@pytest.mark.slow
def test_a_damaged_line_is_named_and_kept_aside_and_the_run_resumes(open_folder, damage, caplog):
    with open_folder() as run:
        run.start()
    written = b'{"step": 1}\n' + damage + b'\n{"step": 3}\n{"step": 4}\n'
    (run.path / "metrics.jsonl").write_bytes(written)
    with open_folder() as run:
        run.start(3)
    assert [json.loads(line)["step"] for line in (run.path / "metrics.jsonl").open()] == [1, 3]
    assert "metrics.jsonl is damaged at line 2" in caplog.text
    assert [copy.read_bytes() for copy in run.path.glob("metrics.jsonl.damaged*")] == [written]


@pytest.mark.parametrize("text", ["[" * 99_999, "[]", "{"], ids=len)
def test_a_damaged_config_is_named(open_folder, tmp_path, text):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.json").write_text(text)
    with pytest.raises(ValueError, match=r"config\.json is damaged"):
        open_folder()
