"""How well each schedule orders a group, against the tokens that it computes. See docs/evidence.md."""

import argparse
import json
import random
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from fitted_judge import Errors, SimulatedJudge
from transformers import AutoTokenizer
from workloads import Recorder, Texts

from llmv_recipes.runs.statistics import mean_over_seeds
from llmv_rl import Verifier
from llmv_rl.backends.encoding import PromptEncoder
from llmv_rl.backends.local.plan import plan_prefixes
from llmv_rl.backends.scripted import ScriptedBackend
from llmv_rl.files import JsonlLog
from llmv_rl.rewards.monitor import pair_wins
from llmv_rl.trajectory import Attempt
from llmv_rl.verifier import TournamentRules

MODEL = "HuggingFaceTB/SmolLM3-3B"
STORED = Path(__file__).parent / "results" / "schedules.jsonl"
SCHEDULES = {
    "pointwise": None,
    "seeded": TournamentRules("seeded"),
    "seeded, budget 1": TournamentRules("seeded", budget=1),
    "v1": TournamentRules("v1", aggregation="wins"),
    "v1, least squares": TournamentRules("v1"),
    "pivot": TournamentRules("pivot"),
    "round robin": TournamentRules("round_robin"),
}
NOT_MEASURED = ("seeded, budget 1", "round robin")
ACCURACIES = {"alone": 0.80, "compared": 0.83}  # On 100 pairs, which fix them better than 6 groups do.
TASK_TOKENS = 80
CANDIDATE_TOKENS = 512
COUNTED_GROUPS = 5
SIZE = 16
MEASURED_SIZE = 8


def play(backend: Any, group: Sequence[Attempt], name: str, **settings: Any) -> tuple[list[float], list[Any]]:
    """The candidates' scores, and the games."""
    verifier = Verifier(backend, "answer", style="plain", **settings)
    if (rules := SCHEDULES[name]) is None:
        return verifier.score_groups([group])[0].values.tolist(), []
    ranking = verifier.rank_groups([group], rules)[0].ranking
    return ranking.scores.tolist(), list(ranking.comparisons)


def agreement(scores: Sequence[float], right: Sequence[bool]) -> float:
    """The share of right-wrong pairs that are in the right order. A tie counts half."""
    return float(pair_wins(np.array(scores), np.array(right, dtype=float)).mean())


def stored() -> list[dict[str, Any]]:
    return [json.loads(line) for line in STORED.read_bytes().splitlines()]


def measure(data: Path, count: int, cache: Path) -> None:
    """Four right and four wrong solutions of each of the `count` shortest problems that have as many."""
    solutions: dict[str, dict[str, bool]] = {}
    for row in map(json.loads, data.read_bytes().splitlines()):
        solutions.setdefault(row["task"], {})[row["candidate"]] = bool(row["label"])
    rng, groups = random.Random(0), []
    for task, labels in solutions.items():
        kinds = [[text for text in labels if labels[text] == is_right] for is_right in (True, False)]
        if min(map(len, kinds)) >= MEASURED_SIZE // 2:
            groups.append([Attempt(task, (text,)) for kind in kinds for text in rng.sample(kind, MEASURED_SIZE // 2)])
    backend = Verifier.from_pretrained(MODEL).backend
    rows = stored() if STORED.exists() else []
    for group in sorted(groups, key=lambda group: sum(len(str(each.steps)) for each in group))[len(rows) : count]:
        played = {name: play(backend, group, name, cache=cache) for name in SCHEDULES if name not in NOT_MEASURED}
        games = sorted({(a, b, round(x, 6), round(y, 6)) for _, games in played.values() for a, b, x, y in games})
        scores = {name: np.round(each, 8).tolist() for name, (each, _) in played.items()}
        rows.append({"right": [n < MEASURED_SIZE // 2 for n in range(MEASURED_SIZE)], "scores": scores, "games": games})
        JsonlLog(STORED).rewrite(rows)
        print(f"{len(rows)} of {count} groups", flush=True)


def simulate(errors: Errors, size: int, count: int, tokenizer: Any) -> tuple[dict[str, list[float]], dict[str, float]]:
    """Each schedule's agreement in each group, and the mean of its distinct tokens, as SmolLM3 counts them."""
    rng, right = np.random.default_rng(size), [number % 2 == 0 for number in range(size)]
    texts, encoder = Texts(tokenizer), PromptEncoder(tokenizer, 32_768)
    agreements, tokens = ({name: list[float]() for name in SCHEDULES} for _ in range(2))
    for index in range(count):
        cut: Callable[[int], str] = texts.cut if index < COUNTED_GROUPS else lambda _: ""
        task, judge = f"{index} {cut(TASK_TOKENS)}", ScriptedBackend(SimulatedJudge(errors, right, rng))
        group = [Attempt(task, (f"{number}. {cut(CANDIDATE_TOKENS)}",)) for number in range(size)]
        for name in SCHEDULES:
            recorder = Recorder(judge)
            agreements[name].append(agreement(play(recorder, group, name)[0], right))
            if index < COUNTED_GROUPS:
                encoded = encoder.encode([prompt for each in recorder.rounds for prompt, _ in each])
                tokens[name].append(len(plan_prefixes([each.tokens for each in encoded])))
    return agreements, {name: float(np.mean(each)) for name, each in tokens.items()}


def show(title: str, agreements: dict[str, list[float]], tokens: dict[str, float]) -> None:
    print(f"\n{title}\n\n| Schedule | Agreement | Less the pivots' | Tokens | Share of the pivots' |\n{'|---' * 5}|")
    for name, each in agreements.items():
        lead = mean_over_seeds(np.subtract(each, agreements["pivot"]).tolist())
        assert lead is not None
        interval = "{value:+.3f} ({low:+.3f} to {high:+.3f})".format(**lead)
        cost = f"{tokens[name]:,.0f} | {tokens[name] / tokens['pivot']:.2f}" if tokens else "|"
        print(f"| {name} | {np.mean(each):.3f} | {interval} | {cost} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=200, help="how many to simulate")
    parser.add_argument(
        "--measure", type=Path, help="a labelled file, from which to add the groups that are not stored yet"
    )
    parser.add_argument("--measured-groups", type=int, default=6)
    parser.add_argument("--cache", type=Path, default=Path("runs/schedules.sqlite"), help="lets --measure resume")
    args = parser.parse_args()
    if args.measure:
        return measure(args.measure, args.measured_groups, args.cache)
    real = stored()
    found = {name: [agreement(each["scores"][name], each["right"]) for each in real] for name in real[0]["scores"]}
    show(f"{MODEL}'s own scores, in {len(real)} groups of {MEASURED_SIZE}", found, {})
    errors, tokenizer = Errors.fitted(real).with_accuracies(**ACCURACIES), AutoTokenizer.from_pretrained(MODEL)
    print("\nFitted:", ", ".join(f"{name} {value:.3f}" for name, value in asdict(errors).items()))
    show(f"The simulated judge, in groups of {SIZE}", *simulate(errors, SIZE, args.groups, tokenizer))


if __name__ == "__main__":
    main()
