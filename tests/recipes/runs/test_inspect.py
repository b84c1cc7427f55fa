"""`llmv inspect`, down to what a real browser makes of its page."""

import json
import re
import shutil
import subprocess
from html import unescape

import numpy as np
import pytest

from llmv_recipes.runs import rollouts
from llmv_rl.cli import main

HOSTILE = "</pre></title>\"><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">\ud800"


def row(step, label, score, text="an answer", **more):
    said = {"score": score, "criteria": {text: 0.25}, "analyses": [text], "error": text, **more}
    paid = {"reward": label, "advantage": label - 0.5, "verifier": said}
    return {"step": step, "group_index": 0, "task": text, "candidate": text, "label": label, "reference": text, **paid}


def run_folder(folder, rows, version=1):
    (folder / "config.json").write_text(json.dumps({"format_version": version, "recipe": "grpo_math", "settings": {}}))
    logged = [{"step": step, "verifier/trust": step / 1000, "eval/accuracy": None} for step in range(1000)]
    for name, lines in {"metrics.jsonl": logged, "rollouts.jsonl": rows}.items():
        (folder / name).write_text("".join(f"{json.dumps(each)}\n" for each in lines))
    return str(folder)


def test_a_groups_misranking_is_its_worst_pairs():
    rng = np.random.default_rng(0)
    for _ in range(100):
        labels, scores = rng.choice([0, 0.5, 1], 6).tolist(), rng.random(6).tolist()
        leads = np.subtract.outer(scores, scores)[np.less.outer(labels, labels)]
        assert rollouts.Group("train", list(map(row, [1] * 6, labels, scores))).misranking == leads.max(initial=0)


def test_the_worst_come_first_and_the_rest_are_spread_over_a_long_run(tmp_path):
    run_folder(tmp_path, [row(step, label, abs(label - step / 999)) for step in range(1000) for label in (0, 1)])
    found = rollouts.select(tmp_path)
    assert (found.groups, found.misranked) == (1000, 500)
    assert [group.rows[0]["step"] for group in found.worst] == list(range(999, 979, -1))
    assert [group.rows[0]["step"] for group in found.spread] == list(range(0, 1000, 64))


def test_the_first_releases_rows_and_a_torn_line_still_open(tmp_path):
    old = [{"step": 1, "task": "2 + 3?", "candidate": f"It is {n}", "label": n == 5, "reference": "5"} for n in (5, 6)]
    folder = run_folder(tmp_path, old)
    with (tmp_path / "rollouts.jsonl").open("a") as file:
        file.write('{"step": 2, "ta')
    assert main(["inspect", folder]) == 0
    page = (tmp_path / "inspect.html").read_text()
    assert (page.count("<section>"), page.count("<article"), page.count("<svg")) == (1, 2, 1)


def test_what_is_no_run_or_no_page_is_refused(tmp_path, capsys):
    assert main(["inspect", str(tmp_path)]) == 2
    assert main(["inspect", run_folder(tmp_path, []), f"--output={tmp_path / 'metrics.jsonl'}"]) == 2
    assert main(["inspect", run_folder(tmp_path, [], version=99)]) == 2
    assert re.fullmatch(r"error: .*no config.json\nerror: .*\.html.*\nerror: .*newer.*\n", capsys.readouterr().err)


@pytest.fixture
def hostile_page(tmp_path):
    steps = [{"text": HOSTILE, "score": 0.5, "credit": credit} for credit in (0.2, -0.1)]
    assert main(["inspect", run_folder(tmp_path, [row(1, 1, 0.2, HOSTILE), row(1, 0, 0.9, HOSTILE, steps=steps)])]) == 0
    return tmp_path / "inspect.html"


def test_outside_text_makes_no_tag(hostile_page):
    page = hostile_page.read_text()
    assert not {"script", "img"} & set(re.findall(r"<(\w+)", page))
    assert "rgba(0,114,178,0.45)" in page and "rgba(213,94,0,0.23)" in page


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="opt-in: install chromium")
def test_a_browser_shows_it_as_text_and_the_group_side_by_side(hostile_page, tmp_path):
    """Without the page's own policy, which would also stop the script that measures it."""
    probe = """<script>
        const [a, b] = [...document.querySelectorAll("article")].map(each => each.getBoundingClientRect());
        const found = [document.title, document.images.length, a.top == b.top, a.right < b.left];
        document.body.textContent = JSON.stringify([...found, document.querySelector("article pre").textContent]);
    </script>"""
    hostile_page.write_text(re.sub("<meta http-equiv[^>]*>", "", hostile_page.read_text()) + probe)
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    browser = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={tmp_path / 'profile'}", *offline]
    shown = subprocess.run([*browser, "--dump-dom", hostile_page.as_uri()], capture_output=True, text=True, timeout=120)
    found = json.loads(unescape(re.search(r"<body>(\[.*\])", shown.stdout, re.DOTALL)[1]))
    assert found == [tmp_path.name, 0, True, True, HOSTILE.replace("\ud800", "?")]
