"""Pick the best candidate of each task by tournament, writing one JSON line a task as it goes."""

import argparse
import hashlib
import json
from dataclasses import asdict
from pathlib import Path

from tqdm.auto import tqdm

from ..analysis.tasks import Task, require_references
from ..criteria import load_criteria
from ..files import JsonlLog
from ..verifier import SCHEDULES, TournamentRules
from . import flags

FORMAT_VERSION = 1


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_file_flags(parser)
    flags.add_verifier_flags(parser)
    parser.add_argument("--schedule", choices=SCHEDULES, default="pivot")
    parser.add_argument("--pivots", type=flags.at_least(1), default=2)
    parser.add_argument("--budget", type=float, help="comparisons for each candidate, in the seeded and v1 schedules")
    parser.add_argument("--seed", type=flags.at_least(0), default=0)
    parser.add_argument("--output", type=Path, help="a JSONL file, which the same command completes; default: stdout")


def run(args: argparse.Namespace) -> int:
    tasks = flags.tasks_of(args, labelled=False)
    if args.use_reference:
        require_references(tasks)
    config = flags.config_of(args, criteria=vars(args).get("criteria") or flags.criteria_for(tasks))
    criteria = load_criteria(config.criteria)
    rules = TournamentRules(args.schedule, args.pivots, "wins", args.seed, seat_by_content=False, budget=args.budget)
    asking = flags.settings_of(config)
    settings = (flags.model_of(config), criteria, asking, args.frames, args.use_reference)
    given = {name: value for name, value in asdict(rules).items() if value is not None}  # Stored keys have no budget.
    keys = [_key(task, (settings, given)) for task in tasks]
    output = JsonlLog(args.output, opening='{"format_version": ') if args.output else None
    done = _already_ranked(output, keys) if output else 0
    verifier = config.load()
    for task, key in tqdm(list(zip(tasks, keys, strict=True))[done:], "ranking", len(tasks), initial=done):
        group = task.attempts(args.frames, args.use_reference, verifier.view is not None)
        [result] = verifier.rank_groups([group], rules)
        winner = task.candidates[result.ranking.best]
        line = {
            "format_version": FORMAT_VERSION,
            "key": key,
            "task": task.text,
            "best": result.ranking.best,
            "scores": result.ranking.scores.tolist(),
            "places": [candidate.place for candidate in task.candidates],
            "shortened": result.usage.shortened,
            "candidate": winner.as_given or str(winner),
        }
        output.append([line]) if output else print(json.dumps(line, default=str), flush=True)
    return 0


def _key(task: Task, settings: object) -> str:
    digest = hashlib.sha256(ascii((task, settings)).encode())
    for video in (each.content for each in task.candidates if isinstance(each.content, Path)):
        with video.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _already_ranked(output: JsonlLog, keys: list[str]) -> int:
    """Anything else in the file is someone's data, and is not overwritten."""
    stored = [row and row.get("key") for _, row in output.numbered()]
    if stored[: len(keys)] != keys[: len(stored)]:
        raise ValueError(f"{output.path} holds something other than this ranking; choose another --output")
    output.append([])  # A file that cannot be written should show before the model loads.
    return min(len(stored), len(keys))
