"""The manual's Python runs, the docstrings' examples give what they show, and the links lead somewhere."""

import ast
import doctest
import re
import socket
import subprocess
import sys
import textwrap
from importlib import import_module
from pathlib import Path
from urllib.parse import unquote

import pytest

from llmv_rl import RewardModel
from support.fake_api import FakeApi, chat_api, chat_reply, hashed_score
from support.service import fussy_judge, serving

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)

HUB_ID = re.compile(r"(Qwen|HuggingFaceTB|google|meta-llama|mistralai|deepseek-ai|microsoft|allenai)/[\w.-]+")
EPISODE_STEPS, LEARNING_STEPS = 20, 45


def statements(page):
    """Those of the page's Python blocks, numbered by their lines in the page."""
    text = page.read_text(encoding="utf-8")
    for block in FENCE.finditer(text):
        # tinker has an environment of its own, in which tests/other_trainers/test_tinker.py runs its block.
        if block[2] in ("python", "py") and "trainers.tinker" not in block[3]:
            yield from ast.parse("\n" * text.count("\n", 0, block.start(3)) + textwrap.dedent(block[3]), page).body


def has_python(page):
    return any(block[2] in ("python", "py") for block in FENCE.finditer(page.read_text(encoding="utf-8")))


@pytest.fixture(scope="module")
def tiny_language_model(tmp_path_factory):
    from support.tiny_models import answering, saved, tiny_text_model

    return saved(tmp_path_factory.mktemp("qwen"), *answering(*tiny_text_model(initializer_range=0.02)))


def on_the_scale_asked_for(body):
    asked, score = str(body["messages"]), hashed_score(body["messages"])
    best, worst = ("Yes", "No") if "Yes or No" in asked else ("9", "1") if "one digit" in asked else ("A", "T")
    return chat_reply({best: score, worst: 1 - score}, text="An analysis.", usage={"prompt_tokens": 100})


@pytest.fixture
def service():
    with serving(RewardModel(fussy_judge())) as url:
        yield url


@pytest.fixture
def server(monkeypatch, service):
    """An imitation of any model's server. Only it and the reward service can be reached."""
    look_up, connect = socket.getaddrinfo, socket.socket.connect

    def check(address):
        if isinstance(address, tuple) and f"http://{address[0]}:{address[1]}" not in (
            service,
            api.url.removesuffix("/v1"),
        ):
            pytest.fail(f"a snippet tried to reach {address}")

    def answer(path, body):
        if path.endswith("/models"):
            return {"data": [{"id": "judge", "aliases": api.model_names}]}
        return chat_api(on_the_scale_asked_for)(path, body)

    with FakeApi(answer) as api:
        api.model_names = []
        monkeypatch.setattr(socket, "getaddrinfo", lambda *to, **rest: check(to[:2]) or look_up(*to, **rest))
        monkeypatch.setattr(socket.socket, "connect", lambda self, to: check(to) or connect(self, to))
        yield api


def shorten_episodes(monkeypatch):
    import gymnasium
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.callbacks import CallbackList, ConvertCallback

    make, init_callback = gymnasium.make, BaseAlgorithm._init_callback

    def stopping_early(agent, *arguments, **settings):
        start = agent.num_timesteps
        stop = ConvertCallback(lambda *_: agent.num_timesteps < start + LEARNING_STEPS)
        return init_callback(agent, CallbackList([init_callback(agent, *arguments, **settings), stop]))

    monkeypatch.setattr(gymnasium, "make", lambda name, **s: make(name, **s | {"max_episode_steps": EPISODE_STEPS}))
    monkeypatch.setattr(BaseAlgorithm, "_init_callback", stopping_early)


def shorten_training(monkeypatch):
    from transformers import TrainingArguments

    settle = TrainingArguments.__post_init__

    def one_step_on_the_cpu(config):
        vars(config).update(max_steps=1, max_completion_length=8, use_cpu=True, bf16=False, report_to="none")
        settle(config)

    monkeypatch.setattr(TrainingArguments, "__post_init__", one_step_on_the_cpu)


@pytest.fixture
def run_page(request, server, service, monkeypatch, tmp_path):
    """Runs a page in an empty folder, with stand-ins for its models and servers, and gives its variables."""

    def stand_in(text):
        if HUB_ID.fullmatch(text):
            return request.getfixturevalue("tiny_verifier" if "VL" in text else "tiny_language_model")
        if text.endswith(":8100"):
            return service
        return re.sub(r"^https?://[^/]+", server.url.removesuffix("/v1"), text)

    def run(page):
        program = ast.Module(list(statements(page)), [])
        source = ast.unparse(program)
        if "stable_baselines3" in source:
            shorten_episodes(monkeypatch)
        if re.search(r"\btrl\b|Trainer\b", source):
            shorten_training(monkeypatch)
        for node in ast.walk(program):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                node.value = stand_in(node.value)
                server.model_names.append(node.value)  # Whichever model the page asks for, the server has it.
        monkeypatch.chdir(tmp_path)
        variables = {"__name__": "__main__"}
        exec(compile(program, page, "exec"), variables)
        return variables

    return run


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::llmv_rl.errors.VerifierWarning")  # Random weights are a doubtful judge.
@pytest.mark.parametrize("page", [page for page in PAGES if has_python(page)], ids=lambda page: page.name)
def test_a_pages_python_runs_in_order(page, run_page):
    run_page(page)


def test_blocks_share_their_variables_and_a_fault_names_its_line(run_page, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n\n```bash\nls\n```\n\n- A list\n\n  ```python\n  1 / x\n  ```\n")
    with pytest.raises(ZeroDivisionError) as raised:
        run_page(page)
    assert (raised.traceback[-1].path, raised.traceback[-1].lineno + 1) == (page, 12)


def modules_with_examples():
    for file in sorted((ROOT / "llmv_rl").rglob("*.py")):
        if ">>> " in file.read_text(encoding="utf-8"):
            name = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            yield pytest.param(name, marks=[pytest.mark.slow] if "trainers" in file.parts else [])


@pytest.mark.parametrize("module", list(modules_with_examples()))
def test_a_docstrings_example_gives_what_it_shows(module, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    failed, tried = doctest.testmod(import_module(module), verbose=False)
    assert tried and not failed


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As a git host spells them. Building the site checks its own spelling."""
    headings = re.findall(r"^#+ +(.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", re.sub(r"\]\(.*?\)", "", each)).lower().replace(" ", "-") for each in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_a_missing_page_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("## The `x_y` flag?\n[a](#the-x_y-flag) [b](page.md#other) [c](gone.md) `f[0](1)`\n")
    assert list(broken_links(page)) == ["page.md#other", "gone.md"]


def test_the_sites_menu_has_every_page():
    listed = re.findall(r": (\S+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    assert set(listed) == {page.name for page in PAGES[2:]}


@pytest.mark.slow
def test_the_site_builds_with_its_examples_and_without_the_batch_methods(tmp_path):
    pytest.importorskip("mkdocstrings", reason="needs the docs extra")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path], cwd=ROOT, check=True)
    reference = (tmp_path / "reference" / "index.html").read_text(encoding="utf-8")
    assert 'id="llmv_rl.Verifier.score"' in reference and "score_groups" not in reference
    assert "&gt;&gt;&gt;" in reference and "<blockquote>" not in reference
