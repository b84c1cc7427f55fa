import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from llmv_rl import Verifier, VerifierError
from llmv_rl.backends.base import Excerpt, Prompt
from llmv_rl.verifier.cache import ScoreCache, cache_key
from support.fake_api import FakeApi, chat_api
from support.scripted import ScriptedBackend, paper_verifier
from support.tiny_models import saved, tiny_text_model

pytestmark = pytest.mark.filterwarnings("ignore:only .* is on the scale")

CANDIDATES = [f"attempt {index}" for index in range(3)]


@pytest.fixture
def api():
    with FakeApi(chat_api()) as api:
        yield api


@pytest.mark.parametrize("reasoning_tokens", [0, 9])
@pytest.mark.slow
def test_a_second_run_asks_the_model_nothing_and_a_changed_candidate_only_what_is_new(api, tmp_path, reasoning_tokens):
    def run(candidates, cache=tmp_path / "scores.db"):
        api.requests.clear()
        verifier = Verifier.from_server(
            api.url, "judge", "math", style="paper", cache=cache, reasoning_tokens=reasoning_tokens
        )
        return verifier.rank("task", candidates, schedule="round_robin").scores.tolist(), list(map(str, api.posts))

    (plain, asked), (first, _), (second, none) = run(CANDIDATES, None), run(CANDIDATES), run(CANDIDATES)
    assert plain == first == second and none == []
    changed = [*CANDIDATES[:2], "another"]
    (plain, asked_anew), (cached, resent) = run(changed, None), run(changed)
    assert cached == plain and resent and sorted(resent) == sorted(set(asked_anew) - set(asked))


@pytest.mark.parametrize(
    "change",
    [
        {"task": "another"},
        {"reference": "4"},
        {"steps": [np.ones((8, 8, 3), np.uint8)]},
        {"identity": "another"},
        {"criteria": {"other": "Is it neat?"}},
        {"scale": "digits"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_key_covers_content_model_and_settings(tmp_path, change):
    def asked(task="task", reference=None, steps=(np.zeros((8, 8, 3), np.uint8),), identity="model", **settings):  # noqa: B008
        backend = ScriptedBackend(lambda prompt: 0.5)
        backend.identity = identity
        paper_verifier(backend, **{"criteria": "answer"} | settings, cache=tmp_path / "db").score(
            task, [steps], reference
        )
        return len(backend.prompts)

    assert (asked(), asked(), asked(**change)) == (1, 0, 1)


def test_new_weights_in_the_same_folder_are_not_served_old_scores(tmp_path):
    def score(**cache):
        return Verifier.from_pretrained(tmp_path / "model", min_mass=0, device="cpu", **cache).score("task", ["x"])[0]

    saved(tmp_path / "model", *tiny_text_model(seed=0))
    old = score(cache=tmp_path / "db")
    saved(tmp_path / "model", *tiny_text_model(seed=1))
    assert score(cache=tmp_path / "db") == score() != old
    with pytest.raises(ValueError, match="weights may change"):
        Verifier.from_model(*tiny_text_model(), cache=tmp_path / "db")


def test_format_1_keeps_its_keys():
    key = cache_key(["reading", "model", ["No", "Yes"]], Prompt(("Is ", Excerpt("4"), " right?"), "<score>\n"))
    assert key.hex()[:16] == "4e81080263e831c3"


WRITER = """
import itertools, sys
from llmv_rl.verifier.cache import ScoreCache
cache = ScoreCache(sys.argv[1])
for batch in itertools.count():
    cache.add({f"{sys.argv[2]} {batch} {row}".encode(): "x" * 9000 for row in range(400)})
    print(batch, flush=True)
"""


def test_processes_share_a_cache_and_one_killed_in_mid_write_leaves_it_whole(tmp_path):
    path, journal = tmp_path / "db", tmp_path / "db-journal"
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, path, name], stdout=subprocess.PIPE) for name in "ab"]
    assert [int(writer.stdout.readline()) for writer in writers] == [0, 0]
    while not journal.exists():
        pass
    for writer in writers:
        writer.kill()
        writer.communicate()
    cache = ScoreCache(path)
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        keys = [key for (key,) in database.execute("SELECT key FROM entries")]
    assert len(keys) >= 800 and len(keys) % 400 == 0 and set(cache.get(keys).values()) == {"x" * 9000}


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data.replace(b'"mass": 1.0', b'"mass": 0.9').replace(b'"mass": 0.99', b'"mass": 0.98'),
        lambda data: data[: len(data) // 2 + 100],
        lambda data: b"no database" * 100,
        lambda data: data[:4096] + bytes(len(data) - 4096),
        lambda data: data[:63] + b"\x02" + data[64:],
    ],
    ids=["a digit", "cut off", "another file", "zeroed", "a newer format"],
)
def test_a_damaged_cache_is_reported_and_left_alone(api, tmp_path, damage):
    path = tmp_path / "db"
    Verifier.from_server(api.url, "judge", "math", style="paper", cache=path).score("task", CANDIDATES)
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(VerifierError, match="score cache"):
        Verifier.from_server(api.url, "judge", "math", style="paper", cache=path).score("task", CANDIDATES)
    assert path.read_bytes() == damaged


FULL_DISK = """
import resource, signal, sys
from llmv_rl import Verifier
from llmv_rl.backends.scripted import ScriptedBackend

backend = ScriptedBackend(lambda prompt: 0.25)
backend.identity = "one model"
verifier = Verifier(backend, cache=sys.argv[1])
verifier.score("task", ["kept"])
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
for call in range(2):
    assert set(verifier.score("task", [f"{call} {n}" for n in range(200)])) == {0.25}
backend.judge = None
assert verifier.score("task", ["kept"]) == [0.25]
"""


def test_when_the_disk_is_full_the_scores_arrive_and_the_cache_says_that_it_stopped(tmp_path):
    run = subprocess.run([sys.executable, "-c", FULL_DISK, tmp_path / "scores.db"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("VerifierWarning: cannot use the score cache") == 1 and "stopped keeping" in run.stderr
