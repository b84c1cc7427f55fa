"""`llmv report`, on synthetic runs whose answers are known."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from llmv_recipes.runs.statistics import Cost, cost_to_reach, improvement, interquartile_mean, speed_up
from llmv_rl.cli import main


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(name, seed, curve, *, every=10, steps=100, seconds=1.0, **settings):
    """A run as the GRPO recipe writes it, with 8 completions a step and an accuracy of `curve(step)`."""
    folder = Path(f"{name}{seed}")
    folder.mkdir()
    settings = dict(model="tiny", beta=0.1, seed=seed, output_dir=str(folder), eval_every=every) | settings
    config = dict(format_version=1, recipe="grpo_math", seed=seed, settings=settings, file_digests={})
    (folder / "config.json").write_text(json.dumps(config))
    rows = [{"step": step, "completions": 8 * step} for step in range(steps + 1)]
    for row in rows[1:]:
        row |= {"step_time": seconds, "verifier/seconds": seconds - 1}
    for row in rows[::every]:
        row["eval/accuracy"] = curve(row["step"])
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "summary.json").write_text(json.dumps({"steps": steps}))
    return folder


def line(steps_to_one):
    return lambda step: step / steps_to_one


@pytest.fixture
def two_arms():
    """The verifier halves the completions and triples each step's time."""
    return [write_run("v", seed, line(slow / 2), seconds=3) for seed, slow in enumerate((200, 220, 240))] + [
        write_run("s", seed, line(slow), beta=0.0) for seed, slow in enumerate((200, 220, 240))
    ]


@pytest.fixture
def report(capsys):
    def run(*arguments):
        assert main(["report", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_the_papers_table_by_hand(two_arms, report, capsys):
    result = report(*two_arms)
    assert (result["baseline"], list(result["arms"]), result["notes"]) == ("beta=0", ["beta=0", "beta=0.1"], [])
    sparse, ours = result["arms"].values()
    low, _, high = ours["targets"]
    assert (ours["seeds"], ours["verifier_time_share"]) == (3, pytest.approx(2 / 3))
    assert low["samples"]["by_seed"] == pytest.approx([160, 176, 192]) and low["seconds"]["value"] == pytest.approx(66)
    assert (low["samples_ratio"]["value"], low["seconds_ratio"]["value"]) == pytest.approx((2, 2 / 3))
    assert 1 < low["samples_ratio"]["low"] < 2 < low["samples_ratio"]["high"]
    finals = np.array([100 / 200, 100 / 220, 100 / 240])
    assert sparse["final"]["high"] == pytest.approx(finals.mean() + 4.3027 * finals.std(ddof=1) / 3**0.5, abs=1e-4)
    assert sparse["curves"]["samples"][-1] == {"at": 800, **sparse["final"]}
    # No sparse seed reaches 0.6 in its 800 completions.
    assert sparse["targets"][2]["samples"] == {"value": 800, "bound": "lower", "by_seed": [None] * 3}
    assert [high["samples_ratio"][key] for key in ("value", "bound", "high")] == [
        pytest.approx(800 / 528),
        "lower",
        None,
    ]

    assert main(["report", *map(str, two_arms), "--targets", "0.45", "--plot", "out/curves.svg"]) == 0
    rows = [" ".join(row.split()) for row in capsys.readouterr().out.splitlines()]
    assert "0.45 beta=0 2/3 over 771 - over 96 -" in rows
    assert any(row.startswith("0.45 beta=0.1 3/3 396 over 1.95 (at least ") for row in rows)
    assert "beta=0.1 (n = 3)" in Path("out/curves.svg").read_text()


@pytest.mark.parametrize("true_ratio", [1.0, 1.8])
def test_a_known_ratio_is_recovered_from_noisy_curves(report, true_ratio):
    rng = np.random.default_rng(0)

    def noisy(scale):
        return lambda step: rng.binomial(500, 0.04 + 0.8 * (1 - np.exp(-((step / scale) ** 2)))) / 500

    scales = [50, 55, 60, 65, 70]
    runs = [write_run("s", seed, noisy(scale), every=4, beta=0) for seed, scale in enumerate(scales)]
    runs += [write_run("v", seed, noisy(scale / true_ratio), every=4) for seed, scale in enumerate(scales[::-1])]
    for target in report(*runs)["arms"]["beta=0.1"]["targets"]:
        ratio = target["samples_ratio"]
        assert ratio["low"] < true_ratio < ratio["high"] and ratio["value"] == pytest.approx(true_ratio, rel=0.05)
        assert (ratio["low"] > 1) == (true_ratio > 1)


@pytest.mark.slow
def test_the_interval_covers_one_for_equal_arms_of_three_seeds_about_95_times_in_100():
    rng, seeds = np.random.default_rng(0), 3
    ratios = [
        speed_up(*([Cost(x, True) for x in arm] for arm in rng.lognormal(0, 0.3, (2, seeds)))) for _ in range(300)
    ]
    assert 0.92 <= np.mean([ratio["low"] < 1 < ratio["high"] for ratio in ratios]) <= 0.99


def test_crossings_and_bounds_by_hand():
    spent, values = np.array([0.0, 10, 20, 30]), np.array([0.1, 0.5, 0.2, 0.9])
    costs = [cost_to_reach(target, spent, values) for target in (0.05, 0.3, 0.5, 0.95)]
    assert [(round(cost.spent, 9), cost.reached) for cost in costs] == [(0, True), (5, True), (10, True), (30, False)]
    start, five, ten, never = costs
    assert speed_up([ten], [five]) == dict(value=pytest.approx(2), bound=None, low=None, high=None)
    assert speed_up([ten, ten], [ten, ten]) == dict(value=1, bound=None, low=1, high=1)
    worse = speed_up([ten, ten], [ten, never])
    assert (worse["value"], worse["bound"], worse["low"]) == (0.5, "upper", None) and worse["high"] > 0.5
    assert speed_up([never], [ten, never]) is None and speed_up([ten], [start]) is None


def test_an_unfinished_run_with_a_torn_line_counts_as_far_as_it_went(two_arms, report):
    Path("v2/summary.json").unlink()
    lines = Path("v2/metrics.jsonl").read_text().splitlines(keepends=True)
    Path("v2/metrics.jsonl").write_text("".join(lines[:35]) + lines[35][:20])
    result = report(*two_arms)
    ours = result["arms"]["beta=0.1"]
    assert (ours["seeds"], ours["final"]["seeds"], ours["curves"]["samples"][-1]["seeds"]) == (3, 2, 2)
    assert [target["seeds_not_reached"] for target in ours["targets"]] == [[], [2], [2]]
    assert [target["samples_ratio"]["bound"] for target in ours["targets"][:2]] == [None, "upper"]
    assert ["line 36 is torn" in result["notes"][0], "v2 is unfinished" in result["notes"][1]] == [True, True]


@pytest.mark.parametrize(
    "file, text, message",
    [
        ("config.json", None, "no config.json"),
        ("config.json", '{"format_version": 1, "se', "damaged"),
        ("config.json", '{"model_type": "llama"}', "no run"),
        ("config.json", "[]", "no JSON object"),
        ("config.json", '{"format_version": 99}', "newer llmv-rl"),
        ("metrics.jsonl", None, "has logged no"),
        ("metrics.jsonl", "", "has logged no eval/success or eval/accuracy"),
        ("metrics.jsonl", '{"step": 0, "eval/accuracy": NaN}\n{"step": 1, "eval/accuracy": "1"}', "no usable"),
        ("metrics.jsonl", '{"step": 0, "eval/success": 0.5}', "it has eval/success by steps"),
    ],
)
def test_a_folder_that_cannot_be_used_is_named_and_changes_nothing(two_arms, report, file, text, message):
    bad = write_run("bad", 7, line(1))
    (bad / file).unlink() if text is None else (bad / file).write_text(text)
    result = report(bad, *two_arms)
    assert result["arms"] == report(*two_arms)["arms"]
    assert result["notes"][-1].startswith("bad7 is left out") and message in result["notes"][-1]


@pytest.mark.parametrize("file", ["metrics.jsonl", "summary.json"])
def test_a_finished_run_that_lost_its_end_has_no_final_value(two_arms, report, file):
    Path("v0", file).write_bytes(Path("v0", file).read_bytes()[:-5])
    result = report(*two_arms)
    assert result["arms"]["beta=0.1"]["final"]["seeds"] == 2 and "v0 is unfinished" in result["notes"][-1]


def test_a_gap_in_a_log_costs_its_arm_the_clock_but_not_the_curve(two_arms, report):
    log = Path("v0/metrics.jsonl")
    log.write_bytes(log.read_bytes().replace(b'{"step": 13,', b"\xff\x00"))
    result = report(*two_arms)
    first = result["arms"]["beta=0.1"]["targets"][0]
    assert (first["samples_ratio"]["value"], first["seconds"], first["seconds_ratio"]) == (pytest.approx(2), None, None)
    assert "line 14" in result["notes"][0] and "v0 has no wall-clock time" in result["notes"][1]


def test_a_run_whose_scores_came_from_a_cache_is_named(two_arms, report):
    log = Path("v0/metrics.jsonl")
    log.write_text(log.read_text().replace('{"step": 13,', '{"verifier/cache_hits": 4, "step": 13,'))
    assert report(*two_arms)["notes"] == ["v0 took scores from a cache, so its time leaves out what they cost"]


def test_more_frequent_evaluation_gives_an_arm_no_lead(report):
    def spiky(step):
        return step / 100 + 0.5 * (step == 5)

    result = report(write_run("s", 0, spiky, every=20, beta=0), write_run("v", 0, spiky, every=5))
    assert [each["samples_ratio"]["value"] for each in result["arms"]["beta=0.1"]["targets"]] == [1, 1, 1]
    assert "evaluation steps differ: s0" in result["notes"][0]


def test_arms_are_told_apart_by_what_changes_learning_and_a_seed_counts_once(report):
    runs = [write_run("a", 0, line(100), threads=1), write_run("a", 1, line(100), threads=2, steps=50)]
    runs += [write_run("again", 0, line(100), steps=20), write_run("b", 2, line(100), scale="digits")]
    result = report(*runs, runs[0].resolve())
    assert {name: arm["seeds"] for name, arm in result["arms"].items()} == {"scale=(unset)": 2, "scale=digits": 1}
    expected = ["again0 is left out: it repeats the seed", "choose it with --baseline", "end after 400 to 800"]
    assert all(part in note for part, note in zip(expected, result["notes"], strict=True))
    assert report(*runs, "--baseline", "b2")["baseline"] == "scale=digits"
    assert report(*runs, "--ignore", "scale")["arms"]["all"]["seeds"] == 3


def test_an_edited_input_file_makes_another_arm_and_a_moved_one_does_not(report):
    for seed, (path, digest) in enumerate([("a/train.csv", "11"), ("b/train.csv", "11"), ("a/train.csv", "22")]):
        config = write_run("r", seed, line(100), train_data=path) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"file_digests": {"train_data": digest}}))
    arms = report("r0", "r1", "r2")["arms"]
    assert [(name, arm["seeds"]) for name, arm in arms.items()] == [
        (f"train_data=train.csv@{d}", n) for d, n in [(11, 2), (22, 1)]
    ]


def test_a_run_says_itself_which_settings_do_not_tell_arms_apart(report):
    runs = [write_run("r", seed, line(100), shards=seed) for seed in range(2)]
    assert len(report(*runs)["arms"]) == 2
    for config in (run / "config.json" for run in runs):
        config.write_text(json.dumps(json.loads(config.read_text()) | {"incidental": ["seed", "output_dir", "shards"]}))
    assert list(report(*runs)["arms"]) == ["all"]


def test_settings_stay_text_in_the_table_and_the_plot(capsys):
    runs = [
        write_run(name, 0, line(100), model=model) for name, model in zip("ab", ["\x1b[2J", r"$\bad{$<b>"], strict=True)
    ]
    assert main(["report", *map(str, runs), "--plot", "curves.png"]) == 0
    out = capsys.readouterr().out
    assert "\x1b" not in out and r"model=$\bad{$<b>" in out and Path("curves.png").read_bytes()[1:4] == b"PNG"


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("missing", "does not exist"),
        (".", "give ./*"),
        ("s0 --metric reward", "has logged no reward"),
        ("s0 --baseline beta=9", "is no arm"),
        ("s0 --ignore colour", "no run has a setting 'colour'"),
        ("s0 --targets nan", "must be finite"),
        ("s0 --plot curves.gif", "must end in"),
    ],
)
def test_bad_arguments_get_one_line(two_arms, capsys, arguments, message):
    assert main(["report", *arguments.split()]) == 2
    [error] = capsys.readouterr().err.splitlines()
    assert message in error


@pytest.mark.parametrize("top, within", [(0.9, True), (90, False)])
def test_only_a_rates_interval_stays_within_0_and_1(report, top, within):
    runs = [write_run("a", seed, lambda step, end=end: end * step / 100) for seed, end in enumerate((0.05, top))]
    [arm] = report(*runs)["arms"].values()
    assert all(0 <= each["low"] <= each["high"] <= 1 for each in (arm["final"], *arm["curves"]["samples"])) is within


def test_a_deeply_nested_config_is_named(report):
    sound, nested = (write_run("a", seed, line(100)) for seed in (0, 1))
    (nested / "config.json").write_text("[" * 100_000)
    assert "config.json is damaged" in report(sound, nested)["notes"][0]


def test_area_and_chance_exist_where_no_seed_reaches_a_target(two_arms, report):
    result = report(*two_arms, "--targets", "2")
    sparse, ours = result["arms"].values()
    assert ours["targets"][0]["samples_ratio"] is None
    assert sparse["area"]["value"] == pytest.approx(np.mean([50 / 200, 50 / 220, 50 / 240]))
    assert ours["area"]["value"] == pytest.approx(2 * sparse["area"]["value"])
    # Three seeds against three come out in this order by chance one time in twenty, and either way one in ten.
    assert [ours["improvement"][key] for key in ("value", "decided", "more_seeds")] == [1, False, 3]
    assert result["verdict"] == "beta=0.1 cannot yet be told from beta=0; about 3 more seeds of each should tell."


def test_the_interquartile_mean_ignores_a_wild_seed():
    assert interquartile_mean([1, 2, 3, 4, 5, 6, 7, 1000])["value"] == 4.5


@pytest.mark.slow
def test_equal_arms_are_seldom_told_apart_and_the_seeds_asked_for_usually_tell():
    rng = np.random.default_rng(0)

    def told(seeds, lead):
        return np.mean(
            [improvement(rng.normal(lead, 1, seeds), rng.normal(0, 1, seeds))["decided"] for _ in range(100)]
        )

    small = improvement(np.array([1.5, 3.5, 4.5, 5.5]), np.array([1.0, 2, 3, 6]))
    assert small["value"] == 10 / 16
    assert told(5, 0) <= 0.1
    assert 0.7 <= told(4 + small["more_seeds"], lead=0.4506) <= 0.9  # That lead wins 10 times in 16.


@pytest.mark.parametrize(
    "ours, placebo, verdict",
    [
        (100, 200, "ours learns faster than sparse and than every placebo."),
        (100, 100, "ours learns faster than sparse, but cannot yet be told from placebo; so far they are too close"),
        (150, 100, "ours learns faster than sparse, but more slowly than placebo."),
        (400, 200, "ours learns more slowly than sparse."),
    ],
)
def test_folders_name_their_arms_and_the_verdict_comes_last(capsys, ours, placebo, verdict):
    arms = {"sparse": (200, 0), "ours": (ours, 1), "placebo": (placebo, 2)}
    runs = [
        write_run(f"{name}-seed", seed, line(slow + seed), beta=beta)
        for name, (slow, beta) in arms.items()
        for seed in range(5)
    ]
    assert main(["report", *map(str, runs)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1].startswith(f"Verdict: {verdict}")
    assert {line.index("5/5") for line in lines[6:9]} == {lines[5].index("Finished")}


def test_a_name_labels_an_arm_and_leaves_its_key(two_arms, report):
    result = report(*two_arms, "--name", "Ours", "v1", "--baseline", "Ours")
    assert {key: arm["label"] for key, arm in result["arms"].items()} == {"beta=0.1": "Ours", "beta=0": "beta=0"}
    assert result["baseline"] == "beta=0.1"
    assert main(["report", *map(str, two_arms), "--name", "beta=0", "v1"]) == 2


def test_ties_do_not_decide_three_seeds():
    assert not improvement(np.ones(3), np.zeros(3))["decided"] and improvement(np.ones(4), np.zeros(4))["decided"]


def test_a_placebo_is_known_by_its_settings_and_short_runs_are_owned_up_to(report):
    arms = {"s": (200, 0, False), "v": (150, 0.1, False), "p": (100, 0.1, True)}
    runs = [
        write_run(name, seed, line(slow + seed), beta=beta, placebo=placebo)
        for name, (slow, beta, placebo) in arms.items()
        for seed in range(5)
    ]
    runs.append(write_run("v", 9, line(10**6), steps=20, placebo=False))
    (runs[-1] / "summary.json").unlink()
    assert report(*runs)["verdict"] == (
        "beta=0.1 placebo=false learns faster than beta=0 placebo=false, but more slowly than beta=0.1 placebo=true. "
        "That leaves out the runs that stopped early (1), which may be the worst."
    )


def test_a_verifier_that_was_never_asked_is_not_named(report):
    sparse = write_run("s", 0, line(200), beta=0.0, verifier="the-presets")
    judged = write_run("v", 0, line(100), verifier="judge")
    assert report(sparse, judged)["models"] == {"model": ["tiny"], "verifier": ["judge"]}
    assert report(sparse)["models"] == {"model": ["tiny"]}


def test_runs_that_stop_at_a_goal_are_compared_on_the_way_to_it_and_not_on_the_shortest_run(report):
    """The sprinter leads for 10 steps, which is all that the one lucky seed lasts, and then needs twice as long."""

    def stopped(name, seed, steps, early, **settings):
        curve = lambda step: np.interp(step, [0, 10, steps], [0, early, 0.5 + seed / 100])  # noqa: E731
        return write_run(f"{name}-seed", seed, curve, steps=steps, stop_at=0.5, **settings)

    runs = [stopped("sparse", seed, 40 + 10 * seed, 0.01, beta=0) for seed in range(1, 6)]
    runs += [stopped("sprinter", seed, 200 + 10 * seed, 0.05) for seed in range(1, 6)]
    runs.append(write_run("sparse-seed", 0, line(20), steps=10, stop_at=0.5, beta=0))
    result = report(*runs)
    assert result["verdict"] == "sprinter learns more slowly than sparse."
    assert (result["stop_at"], result["notes"]) == (0.5, []) and 1800 < result["area_up_to"] < 2000
    for arm in result["arms"].values():
        assert arm["final"] is None and arm["curves"]["samples"][-1]["value"] == pytest.approx(0.5)

    # A seed that ran out of steps is known only that far.
    runs.append(write_run("sprinter-seed", 9, line(1000), steps=150, stop_at=0.5))
    assert report(*runs)["area_up_to"] == 1200


def test_an_archive_gives_the_figures_of_its_folders(two_arms, report, tmp_path_factory):
    archive = shutil.make_archive(tmp_path_factory.mktemp("archive") / "study", "zip", ".")
    packed, plain = report(archive, "--baseline", f"{archive}/s1"), report(*two_arms)
    for result in (packed, plain):
        for arm in result["arms"].values():
            arm["runs"] = [run | {"folder": Path(run["folder"]).name} for run in arm["runs"]]
    assert packed == plain

    Path("torn.zip").write_bytes(Path(archive).read_bytes()[:-30])
    assert report("torn.zip", *two_arms)["notes"] == ["torn.zip is left out: File is not a zip file"]
