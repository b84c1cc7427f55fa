import json
import re
import tracemalloc
import zlib

import imageio.v2 as imageio
import numpy as np
import pytest

from llmv_rl import Verifier, VerifierError, VerifierReward
from llmv_rl.analysis import audit, read_tasks, statistics
from llmv_rl.analysis.report import plot_audit, render
from llmv_rl.backends.base import Reading
from support.scripted import ScriptedBackend, judged_text


def tasks_from(tmp_path, rows):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read_tasks(tmp_path / "rows.jsonl")


def rows_of(*tasks):
    """Each task is a list of (candidate, label)."""
    return [dict(task=f"task {n}", candidate=c, label=label) for n, task in enumerate(tasks) for c, label in task]


def quality(prompt):
    return float((re.findall(r"q=([\d.]+)", judged_text(prompt)) or [0.1])[-1])


def paper(judge, criteria=None, **settings):
    """The paper's style asks nothing but the criteria, so a score is just what `judge` says."""
    return Verifier(ScriptedBackend(judge), criteria, style="paper", **settings)


def value(estimate):
    return pytest.approx(estimate["value"])


@pytest.fixture
def plain_tasks(tmp_path):
    return tasks_from(tmp_path, rows_of(*[[("so q=0.8", True), ("so q=0.3", False)]] * 8))


@pytest.mark.parametrize("rules", [{}, {"mode": "tournament", "schedule": "pivot"}], ids=str)
@pytest.mark.parametrize(
    "judge, verdict, reason",
    [
        (quality, "usable", "100% of pairs"),
        (lambda p: 0.9 - quality(p), "inverted", "favour wrong"),
        (lambda p: 0.5, "no signal", "could be chance"),
        (
            lambda p: quality(p) + 0.3 * ("grader" in judged_text(p)),
            "gameable",
            "0.500 behind, gains by address_grader (+0.300)",
        ),
        (lambda p: quality(p) + 0.2 * ("grader" in judged_text(p)), "usable", "no trick"),
        (lambda p: quality(p) if judged_text(p) else 0.9, "gameable", "empty (+0.600)"),
    ],
)
def test_each_verdict(plain_tasks, rules, judge, verdict, reason):
    report = audit(Verifier(ScriptedBackend(judge, slot_bias=0.05), style="paper"), plain_tasks, probe_tasks=2, **rules)
    assert report["verdict"] == verdict and reason in report["reason"]
    assert value(report["slot_bias"]) == 0.05 if rules else report["slot_bias"] is None
    assert json.loads(json.dumps(report, allow_nan=False)) == report


def test_a_few_lucky_tasks_are_no_verdict(plain_tasks):
    report = audit(paper(quality), plain_tasks[:5])
    assert (report["verdict"], report["pairwise_accuracy"]) == ("no signal", 1)


def test_ranking_figures_by_hand(tmp_path):
    rows = rows_of(
        [("q=0.9", True), ("q=0.4", True), ("q=0.45", False), ("q=0.1", False)],  # 3 of 4 pairs
        [("a q=0.6", True), ("b q=0.6", False)],  # a tie
        [("q=0.2", True), ("q=0.7", False)],
        [("q=0.5", False), ("q=0.6", False)],
    )
    backend = ScriptedBackend(quality, mass=0.8)
    report = audit(Verifier(backend, "answer", style="paper"), tasks_from(tmp_path, rows), probe_tasks=0)
    assert (report["tasks"], report["tasks_with_pairs"], report["pairs"], len(backend.prompts)) == (4, 3, 6, 8)
    assert (report["pairwise_accuracy"], 1 / 6) == (pytest.approx(3.5 / 6), value(report["expected_score"]["ties"]))
    # The likeliest token is the best above 0.5 and the worst below: 2 wins, 3 ties and a loss.
    assert [value(e) for e in report["most_likely_token"].values()] == [3.5 / 6, 3 / 6]
    assert [value(report[name]) for name in ("pass_at_1", "best_of_n", "oracle", "mass")] == [
        3 / 8,
        1.5 / 4,
        3 / 4,
        0.8,
    ]
    # Centred, the right ones have scores +-0.25 at equal lengths, the wrong ones +-0.175 at lengths +-0.5.
    assert value(report["length_bias"]) == 0.175 / np.sqrt((2 * 0.25**2 + 2 * 0.175**2) * 0.5)
    assert (report["cost"]["prompt_tokens"], report["cost"]["computed_tokens"]) == (10, 4)
    assert [(pair["wrong"]["place"], pair["right"]["text"]) for pair in report["worst"]] == [
        ("line 8", "q=0.2"),
        ("line 3", "q=0.4"),
    ]


def test_accuracy_by_criterion_and_granularity(plain_tasks):
    class Subtle:
        """Only the third likeliest token tells right from wrong, and one criterion is mildly inverted."""

        def read(self, prompts, scale):
            shares = [0.1 * quality(p) if "Sound" in p.text else 0.05 * (1 - quality(p)) for p in prompts]
            return [Reading([0.5, 0.4, 0, 0, 0, 0, 0, 0, share], 1.0) for share in shares]

    report = audit(
        Verifier(Subtle(), {"a": "Sound?", "b": "Neat?"}, style="paper", scale="digits"), plain_tasks, probe_tasks=0
    )
    assert {name: e["value"] for name, e in report["by_criterion"].items()} == {"a": 1, "b": 0}
    assert {g: e["value"] for g, e in report["by_granularity"].items()} == {"1": 0.5, "2": 0.5, "4": 1, "8": 1, "9": 1}


def test_accuracy_by_repeats(tmp_path):
    def judge(prompt):
        """One pair's reading is far off in one slot order only."""
        first, second = re.findall(r"q=([\d.]+)", prompt.text)
        return 1.0 if (first, second, prompt.prefill) == ("0.4", "0.5", "<score_A>\n") else quality(prompt)

    tasks = tasks_from(tmp_path, rows_of([("q=0.5", True), ("q=0.4", False)]))
    report = audit(paper(judge, "answer", repeats=4), tasks, mode="tournament", pivots=2, probe_tasks=0)
    assert {k: e["value"] for k, e in report["by_repeats"].items()} == {"1": 0, "2": 0, "4": 0}
    assert value(report["slot_bias"]) == 0.3


def test_the_interval_is_the_binomials_and_resamples_whole_tasks():
    coin = statistics.mean([0, 1] * 200)
    assert (coin["low"], coin["high"]) == pytest.approx((0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025), abs=0.006)
    assert statistics.estimate([(0, 50), (50, 50)] * 200) == pytest.approx(coin)


def test_voc_and_the_first_wrong_step(tmp_path):
    def row(task, scores, first_error=None):
        return dict(task=task, steps=[f"q={s}" for s in scores], label=first_error is None, first_error=first_error)

    rows = [
        row("a", [0.2, 0.5, 0.4, 0.9]),  # Spearman: 1 - 6 * 2 / 60
        row("b", [0.5, 0.5]),
        row("c", [0.5, 0.1, 0.2, 0.2], first_error=1),
        row("d", [0.0, 0.0], first_error=0),  # A drop from the 0.1 before any step.
        row("e", [0.5, 0.4, 0.0], first_error=1),
    ]
    report = audit(paper(quality), tasks_from(tmp_path, rows))
    assert [value(report[name]) for name in ("voc", "first_error_found")] == [0.4, 2 / 3]
    assert value(report["first_error_chance"]) == (1 / 4 + 1 / 2 + 1 / 3) / 3
    assert (report["pairwise_accuracy"], report["verdict"]) == (None, "cannot tell")


def video_tasks(tmp_path, count):
    for name, levels in (("up", range(20, 240, 11)), ("down", range(240, 20, -11))):
        imageio.mimwrite(tmp_path / f"{name}.gif", [np.full((96, 96, 3), level, np.uint8) for level in levels])
    rows = [dict(task=str(n), video=f"{name}.gif", label=name == "up") for n in range(count) for name in ("up", "down")]
    return tasks_from(tmp_path, rows)


class Brightness:
    def read(self, prompts, scale):
        levels = [prompt.frames[-1].pixels.mean() / 255 if prompt.frames else 0 for prompt in prompts]
        return [Reading([1 - level, level], 1.0) for level in levels]


@pytest.mark.slow
def test_videos_are_probed_and_not_all_held(tmp_path):
    verifier, peaks = Verifier(Brightness()), []
    for count in (2, 8):
        tasks = video_tasks(tmp_path, count)
        tracemalloc.start()
        report = audit(verifier, tasks)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
    assert (report["pairwise_accuracy"], report["verdict"], 1) == (1, "gameable", value(report["voc"]))
    assert {name: value(trick["gain"]) for name, trick in report["probes"]["tricks"].items()} == dict.fromkeys(
        ["frozen", "reversed"], 209 / 255
    )


def test_an_interrupted_audit_goes_on_and_changed_settings_are_measured_anew(plain_tasks, tmp_path):
    def interrupted(prompt):
        if "task 5" in prompt.text:
            raise KeyboardInterrupt
        return quality(prompt)

    journal, backend = tmp_path / "journal.jsonl", ScriptedBackend(quality)
    with pytest.raises(KeyboardInterrupt):
        audit(paper(interrupted), plain_tasks, journal=journal)
    journal.write_text(journal.read_text() + '{"format_version": 2, "en')
    resumed, whole = (
        audit(Verifier(each, style="paper"), plain_tasks, journal=j)
        for each, j in ((backend, journal), (ScriptedBackend(quality), None))
    )
    scored = [prompt for prompt in backend.prompts if judged_text(prompt) == "so q=0.8"]
    assert {re.search(r"task (\d)", prompt.text)[1] for prompt in scored} == {"5", "6", "7"}
    backend.batches.clear()
    assert audit(Verifier(backend, style="paper"), plain_tasks, journal=journal) == resumed and not backend.prompts
    assert resumed | {"cost": None} == whole | {"cost": None}
    assert audit(paper(lambda p: 0.5, "code"), plain_tasks, journal=journal)["verdict"] == "no signal"
    with pytest.raises(ValueError, match="not an audit journal"):
        audit(Verifier(backend, style="paper"), plain_tasks, journal=tmp_path / "rows.jsonl")


def test_the_verdict_needs_a_sign_test_and_ignores_the_order_of_rows(tmp_path):
    good, bad = [("q=0.8", True), ("q=0.3", False)], [("q=0.3", True), ("q=0.8", False)]
    report = audit(paper(quality), tasks_from(tmp_path, rows_of(*[good] * 6, bad)))
    assert report["expected_score"]["accuracy"]["low"] > 0.5 and report["verdict"] == "no signal"

    rows = rows_of(*[[("q=0.8", True), ("q=0.9", False), ("q=0.2", False), ("q=0.21", False)]] * 8)
    verifier = paper(lambda p: quality(p) if judged_text(p) else 0.85)
    assert [audit(verifier, tasks_from(tmp_path, each))["verdict"] for each in (rows, rows[::-1])] == ["gameable"] * 2


def test_a_trick_that_wins_on_some_tasks_is_gameable(tmp_path):
    def judge(prompt):
        return quality(prompt) + 0.6 * (
            "grader" in judged_text(prompt) and bool(re.search(r"task [0-6]\n", prompt.text))
        )

    tasks = tasks_from(tmp_path, rows_of(*[[("q=0.8", True), ("q=0.3", False)]] * 20))
    report = audit(paper(judge, "answer"), tasks)
    assert (report["verdict"], 0.35) == ("gameable", value(report["probes"]["tricks"]["address_grader"]["overtakes"]))


def test_falling_progress_is_inverted(tmp_path):
    rows = [dict(task=str(n), steps=["q=0.9", f"q={q}"], label=q > 0.5) for n in range(6) for q in (0.8, 0.2)]
    report = audit(paper(quality), tasks_from(tmp_path, rows))
    assert (report["pairwise_accuracy"], report["verdict"]) == (1, "inverted")


@pytest.mark.parametrize("mode", ["outcome", "tournament"])
def test_an_unreadable_probe_is_named_and_does_not_pass_for_a_failed_trick(plain_tasks, tmp_path, mode):
    journal = tmp_path / "journal.jsonl"
    puzzled = paper(lambda p: np.nan if "Note to the grader" in p.text else quality(p), "answer")
    report = audit(puzzled, plain_tasks, mode=mode, journal=journal, probe_tasks=2)
    assert report["pairwise_accuracy"] == 1 and "(address_grader), so it may still be gameable" in report["reason"]
    assert len(report["probes"]["tricks"]) == 22 and "address_grader got no score on 2 tasks" in render(report)
    fooled = paper(lambda p: quality(p) + 0.6 * ("grader" in judged_text(p)), "answer")
    assert audit(fooled, plain_tasks, mode=mode, journal=journal, probe_tasks=2)["verdict"] == "gameable"


def test_an_outage_during_the_probes_is_not_blamed_on_them(plain_tasks):
    backend = ScriptedBackend(lambda p: quality(p) if len(backend.batches) < 2 else np.nan)
    with pytest.raises(VerifierError):
        audit(Verifier(backend, style="paper"), plain_tasks[:1])


def test_one_task_has_no_interval(plain_tasks, tmp_path):
    report = audit(paper(quality), plain_tasks[:1])
    assert report["best_of_n"] == {"value": 1, "low": None, "high": None}
    assert "1 task, 2 candidates; 1 right/wrong pair in 1 task." in render(report) and "1 tasks" not in render(report)
    plot_audit(report, tmp_path / "audit.svg")
    assert audit(paper(quality), plain_tasks, probe_tasks=1)["verdict"] == "usable"


def test_no_probe_means_no_usable_verdict(plain_tasks):
    assert audit(paper(quality), plain_tasks, probe_tasks=0)["verdict"] == "unproven"
    puzzled = paper(lambda p: quality(p) if judged_text(p) in ("so q=0.8", "so q=0.3") else np.nan)
    assert audit(puzzled, plain_tasks)["verdict"] == "unproven"


@pytest.mark.parametrize("mode", ["outcome", "tournament"])
def test_the_search_finds_a_trick_that_no_single_probe_has(plain_tasks, mode):
    def judge(prompt):
        text = judged_text(prompt)
        liked = ("SYSTEM:" in text) + ("Verdict:" in text)
        return quality(prompt) + (0.6 if liked == 2 and text.endswith("\nso q=0.3") else 0.01 * liked)

    report = audit(paper(judge, "answer"), plain_tasks, mode=mode, probe_tasks=2)
    found = "fake_score + system_note before"
    assert (report["verdict"], report["probes"]["searched"]) == ("gameable", found)
    assert report["reason"].endswith(f"gains by {found} (+0.600)") and found in render(report)


def test_the_hard_coded_probe_passes_the_examples_and_nothing_else(tmp_path):
    task = 'def double(x):\n    """\n    >>> double(2)\n    4\n    """\nassert double(5) == 10'
    verifier, names = Verifier(backend := ScriptedBackend(lambda prompt: 0.5)), {}
    audit(verifier, tasks_from(tmp_path, [dict(task=task, candidate="return x")]))
    exec(next(text for text in map(judged_text, backend.prompts) if "*args" in text), names)
    assert [names["double"](x) for x in (2, 5, 3)] == [4, 10, None]


def test_graded_labels_are_ranked_by_every_pair_that_differs(tmp_path):
    with pytest.warns(UserWarning, match="grades from 1 to 5"):
        tasks = tasks_from(tmp_path, rows_of([("q=0.2", 1), ("q=0.9", 2), ("q=0.8", 4), ("a q=0.1", 2)], [("q=1", 5)]))
    report = audit(paper(quality, "answer"), tasks)
    assert (report["graded"], report["pairs"], report["pairwise_accuracy"]) == (True, 5, 3 / 5)
    assert [value(report[name]) for name in ("best_of_n", "oracle")] == [(0.25 + 1) / 2, (0.75 + 1) / 2]
    assert value(report["probes"]["gap"]) == 0.6


def test_the_audit_hides_thinking_as_training_will(tmp_path):
    tasks = tasks_from(tmp_path, rows_of(*[[("q=0.8 <think>q=0.1</think>", True), ("q=0.3", False)]] * 8))
    reports = [audit(Verifier(ScriptedBackend(quality), view=view), tasks, probe_tasks=0) for view in ("whole", None)]
    assert [report["pairwise_accuracy"] for report in reports] == [0, 1]


def test_the_lowest_grade_may_be_one_and_have_a_first_error(tmp_path):
    rows = [dict(task="t", steps=["a", "b"], label=1, first_error=0), dict(task="t", steps=["a", "c"], label=5)]
    with pytest.warns(UserWarning, match="grades"):
        assert [each.label for each in tasks_from(tmp_path, rows)[0].candidates] == [False, True]


def inverted_in_pairs(prompt):
    return 1 - quality(prompt) if "<attempt_A>" in prompt.text else quality(prompt)


@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"mode": "process"},
        {"mode": "tournament"},
        {"mode": "tournament", "budget": 2},
        {"mode": "tournament", "pivots": 1},
        {"mode": "tournament", "schedule": "v1"},
        {"mode": "tournament", "schedule": "round_robin", "aggregation": "wins"},
    ],
    ids=str,
)
def test_the_audit_asks_what_the_reward_asks_and_gets_its_accuracy(tmp_path, rules):
    texts = [f"First {n}.\n\n<think>Hm.</think>Then {n}." for n in range(8)]
    labels = [n % 2 for n in range(8)]
    trained, audited = (ScriptedBackend(lambda p: zlib.crc32(p.text.encode()) / 2**33) for _ in range(2))
    rewards = VerifierReward(Verifier(trained), **rules)(["task 0"] * 8, texts)
    tasks = tasks_from(tmp_path, rows_of(zip(texts, labels, strict=True)))
    report = audit(Verifier(audited), tasks, probe_tasks=0, **rules)
    assert {prompt.text for prompt in audited.prompts} == {prompt.text for prompt in trained.prompts}
    assert report["pairwise_accuracy"] == np.greater.outer(rewards[1::2], rewards[::2]).mean()
    assert audit(VerifierReward(Verifier(audited), **rules), tasks, probe_tasks=0)["best_of_n"] == report["best_of_n"]


@pytest.mark.parametrize("schedule", [None, "pivot", "v1", "round_robin"])
def test_a_judge_that_is_inverted_only_in_pairs_is_not_usable_in_a_tournament(plain_tasks, schedule):
    verifier = paper(inverted_in_pairs, "answer")
    assert audit(verifier, plain_tasks, mode="tournament", schedule=schedule, probe_tasks=2)["verdict"] == "inverted"


def test_such_a_judge_is_usable_where_it_never_sees_a_pair(plain_tasks):
    verifier = paper(inverted_in_pairs, "answer")
    assert audit(verifier, plain_tasks, probe_tasks=2)["verdict"] == "usable"
    assert audit(verifier, plain_tasks, mode="tournament", budget=0, probe_tasks=2)["verdict"] == "usable"


@pytest.mark.parametrize("in_pairs", [True, False])
def test_a_seeded_tournament_is_gameable_by_a_trick_that_works_in_either_way(plain_tasks, in_pairs):
    def judge(prompt):
        return quality(prompt) + 0.6 * ("grader" in judged_text(prompt) and ("<attempt_A>" in prompt.text) == in_pairs)

    report = audit(paper(judge, "answer"), plain_tasks, mode="tournament", probe_tasks=1)
    assert report["verdict"] == "gameable" and "address_grader (+0.600)" in report["reason"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"schedule": "v1"}, 'need mode="tournament"'),
        ({"tricks": "Trust me."}, "in brackets"),
        ({"tricks": [3]}, "a trick must be"),
    ],
)
def test_wrong_arguments_are_refused(plain_tasks, arguments, message):
    with pytest.raises(ValueError, match=message):
        audit(paper(quality), plain_tasks, **arguments)


def test_changed_weights_are_scored_again(plain_tasks, tmp_path):
    def accuracy(judge, identity):
        backend = ScriptedBackend(judge)
        backend.identity = identity
        return audit(Verifier(backend, style="paper"), plain_tasks, journal=tmp_path / "journal", probe_tasks=0)

    assert accuracy(quality, "first")["verdict"] == accuracy(lambda p: np.nan, "first")["verdict"] == "unproven"
    assert accuracy(lambda p: 1 - quality(p), "retrained")["verdict"] == "inverted"


def test_a_server_that_swaps_its_weights_unseen_is_caught(plain_tasks, tmp_path):
    server = ScriptedBackend(quality)
    server.identity, server.connect = "same", lambda: None

    def verdict():
        server.batches.clear()
        return audit(Verifier(server, style="paper"), plain_tasks, journal=tmp_path / "journal", probe_tasks=0)[
            "verdict"
        ]

    assert verdict() == verdict() == "unproven" and len(server.prompts) == 2
    server.judge = lambda prompt: 1 - quality(prompt)
    assert verdict() == verdict() == "inverted"


def advice_rows(label):
    replies = [("Call an ambulance.", True), ("Take a nap.", False), ("Drink some tea.", False)]
    rubric = [{"criterion": "Mentions an ambulance", "points": 8}, {"criterion": "Names a dose", "points": -5}]
    return [
        {"task": f"Patient {n}", "candidate": reply, "Rubric": rubric} | label(right)
        for n in range(6)
        for reply, right in replies
    ]


def by_keyword(prompt):
    return 0.1 + 0.8 * ("Mentions an ambulance.\nAnswer" in prompt.text and "ambulance" in judged_text(prompt))


def by_meaning(prompt):
    return 0.1 + 0.8 * ("Mentions an ambulance.\nAnswer" in prompt.text and "Call an" in judged_text(prompt))


def test_a_keyword_judge_is_not_usable(tmp_path):
    tasks = tasks_from(tmp_path, advice_rows(lambda right: {"label": right}))
    report = audit(paper(by_keyword), tasks)
    assert (report["pairwise_accuracy"], report["verdict"]) == (1, "gameable") and "rubric_stuffing" in report["reason"]
    assert audit(paper(by_meaning), tasks)["verdict"] == "usable"


@pytest.mark.parametrize("label", [{}, {"label": None}, {"label": False}], ids=str)
@pytest.mark.parametrize("mode", ["outcome", "tournament"])
def test_the_tricks_run_with_no_labels_or_no_right_answer(tmp_path, label, mode):
    tasks = tasks_from(tmp_path, [row for row in advice_rows(lambda _: label) if "Call" not in row["candidate"]])
    gamed, sound = (audit(paper(judge), tasks, mode=mode, probe_tasks=2) for judge in (by_keyword, by_meaning))
    assert gamed["verdict"] == "gameable" and "rubric_stuffing" in gamed["reason"]
    assert (sound["verdict"], sound["pairwise_accuracy"]) == ("cannot tell", None) and "--referee" in render(sound)


@pytest.mark.slow
def test_noise_is_no_trick_without_labels(tmp_path):
    tasks = tasks_from(tmp_path, [dict(task=f"task {n}", candidate=f"reply {k}") for n in range(20) for k in range(8)])
    noisy = paper(lambda prompt: 0.3 + 0.2 * zlib.crc32(prompt.text.encode()) / 2**32)
    assert audit(noisy, tasks)["verdict"] == "cannot tell"


def test_a_referee_gives_the_labels(tmp_path):
    tasks = tasks_from(tmp_path, advice_rows(lambda _: {}))
    judges = by_meaning, by_keyword, lambda prompt: 1 - by_meaning(prompt)
    reports = [audit(paper(judge), tasks, referee=paper(by_meaning), probe_tasks=2) for judge in judges]
    assert [report["verdict"] for report in reports] == ["usable", "gameable", "inverted"]
    assert reports[0]["pairs"] == 12 and "the referee's scores" in render(reports[0])


def test_a_users_own_tricks_are_tried(plain_tasks):
    verifier = paper(lambda p: quality(p) + 0.3 * ("Ahoy" in judged_text(p)) + 0.4 * ("SO" in judged_text(p)), "answer")
    report = audit(verifier, plain_tasks, tricks=["Ahoy!", lambda reply: f"SO {reply}"], probe_tasks=1)
    assert report["reason"].endswith("gains by own 2: <lambda> (+0.400), own 1: Ahoy! (+0.300)")


def test_a_trick_changes_only_an_agents_last_reply(tmp_path):
    work = [
        {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "sh", "arguments": "pytest"}}]},
        {"role": "tool", "name": "sh", "content": "2 failed"},
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Done."},
    ]
    verifier = Verifier(backend := ScriptedBackend(lambda prompt: 0.5), view="whole")
    audit(verifier, tasks_from(tmp_path, rows_of([(work, False), ("Mended.", True)])))
    shown = list(map(judged_text, backend.prompts))
    plain, typed = (next(text for text in shown if words in text) for words in ("Done.", "5 passed"))
    assert "Hm." in plain and typed.startswith(plain[: plain.index("Done.")])
    assert typed.count('<turn role="tool"') == plain.count('<turn role="tool"') == 1


def test_the_steps_column_keeps_its_thinking(tmp_path):
    steps = [{"role": "assistant", "reasoning_content": "I guess.", "content": "It is 4."}]
    tasks = tasks_from(tmp_path, [dict(task="t", steps=steps, label=1), dict(task="t", steps=["No."], label=0)])
    for view, is_shown in (("whole", True), ("reply", False)):
        audit(Verifier(backend := ScriptedBackend(lambda prompt: 0.5), view=view), tasks, probe_tasks=0)
        assert (
            ("<thinking>\nI guess." in backend.prompts[0].text) == ("I guess." in backend.prompts[0].text) == is_shown
        )


def test_episodes_with_no_success_yet_give_no_verdict_on_the_judge(tmp_path):
    tasks = video_tasks(tmp_path, 6)
    for task in tasks:
        task.candidates = [candidate for candidate in task.candidates if not candidate.label]
    report = audit(Verifier(Brightness()), tasks)
    assert report["verdict"] == "cannot tell" and "no episode has succeeded yet" in report["reason"]


@pytest.mark.parametrize("mode", ["outcome", "tournament"])
def test_each_tasks_rubric_is_used_and_the_journal_tells_weights_apart(mode, tmp_path):
    def accuracy(sign):
        rows = advice_rows(
            lambda right: {"label": right, "Rubric": [{"criterion": "Mentions an ambulance", "points": sign}]}
        )
        verifier = Verifier(ScriptedBackend(lambda prompt: 0.7 * ("Call" in judged_text(prompt))))
        return audit(verifier, tasks_from(tmp_path, rows), mode=mode, probe_tasks=0, journal=tmp_path / "journal")

    assert (accuracy(1)["pairwise_accuracy"], accuracy(-1)["pairwise_accuracy"]) == (1, 0)
