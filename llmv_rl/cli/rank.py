"""Pick the best candidate of each task by tournament, writing one JSON line a task as it goes."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..analysis import migrate
from ..analysis.journal import make_key, scoring_settings
from ..analysis.tasks import Task, check_tasks
from ..files import JsonlLog, file_digest
from ..flags import add_options, from_options, option
from ..verifier import TournamentConfig, TournamentRules, Verifier
from . import inputs

FORMAT_VERSION = 2


@dataclass(frozen=True)
class RankConfig:
    seed: int = option(0, "of the tournament's draws", minimum=0)


def add_flags(parser: argparse.ArgumentParser) -> None:
    inputs.add_file_flags(parser)
    parser.add_argument("--output", type=Path, help="a JSONL file, which the same command completes; default: stdout")
    add_options(parser, RankConfig)
    inputs.add_verifier_flags(parser)
    add_options(parser, TournamentConfig)


def run(args: argparse.Namespace) -> int:
    flags = vars(args)
    tasks = inputs.read_file(flags, labelled=False)
    output = JsonlLog(args.output, opening='{"format_version": ') if args.output else None
    # Anything else in the file is someone's data, and is not overwritten.
    not_ours = ValueError(f"{args.output} holds something other than this ranking; choose another --output")
    lines = [line or {} for _, line in output.numbered()] if output else []
    old_lines = [line for line in lines if line.get("format_version") == 1]
    if any(line.get("format_version") != FORMAT_VERSION for line in lines[len(old_lines) :]):
        raise not_ours
    if old_lines:
        flags = migrate.old_defaults(tasks) | {"aggregation": "wins"} | flags
        tasks = migrate.old_tasks(tasks, flags)

    config, rules, frames = inputs.verifier_config(flags), _rules(flags), inputs.frames_of(flags)
    check_tasks(tasks, args.use_reference, has_criteria=config.criteria is not None)
    if old_lines and not migrate.is_old_ranking(old_lines, tasks, config, rules, frames, args.use_reference):
        raise not_ours
    if old_lines and config.style == "plain" and config.view is None:
        config = replace(config, view="whole")  # That was the style's view.
    if output:
        output.append([])  # A file that cannot be written should show before the model loads.

    verifier = config.load()
    settings: dict[str, Any] = {
        "model": config.model,
        "judge": scoring_settings(verifier),
        "criteria": verifier.criteria,
    }
    settings |= {"rules": rules, "frames": frames, "use_reference": args.use_reference}
    keys = [_task_key(task, settings) for task in tasks]
    new_keys = slice(len(old_lines), min(len(lines), len(keys)))
    if [line.get("key") for line in lines[new_keys]] != keys[new_keys]:
        raise not_ours

    done = min(len(lines), len(tasks))
    for task, key in tqdm(zip(tasks[done:], keys[done:], strict=True), "ranking", len(tasks), initial=done):
        line = {"format_version": FORMAT_VERSION, "key": key}
        line |= _rank(verifier, task, rules, frames, args.use_reference)
        if output:
            output.append([line])
        else:
            print(json.dumps(line, default=str), flush=True)
    return 0


def _rules(flags: Mapping[str, Any]) -> TournamentRules:
    """As in `Verifier.rank`: the paper's wins unless told otherwise, and seats in the order of the rows."""
    rules = from_options(TournamentConfig, flags).rules(from_options(RankConfig, flags).seed)
    return replace(rules, aggregation=flags.get("aggregation") or "wins", seat_by_content=False)


def _rank(verifier: Verifier, task: Task, rules: TournamentRules, frames: int, use_reference: bool) -> dict[str, Any]:
    [result] = verifier.rank_groups([task.attempts(frames, use_reference)], rules)
    winner = task.candidates[result.ranking.best]
    return {
        "task": task.text,
        "best": result.ranking.best,
        "scores": result.ranking.scores.tolist(),
        "places": [candidate.place for candidate in task.candidates],
        "shortened": result.usage.shortened,
        "candidate": winner.as_given or str(winner),
    }


def _task_key(task: Task, settings: Mapping[str, Any]) -> str:
    candidates = [
        [each.place, file_digest(each.content) if isinstance(each.content, Path) else each.content, each.evidence]
        for each in task.candidates
    ]
    return make_key(task=task.prompt, reference=task.reference, rubric=task.criteria, candidates=candidates, **settings)
