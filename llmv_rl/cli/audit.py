"""Measure whether a verifier prefers right candidates on your data, and whether it can be gamed."""

import argparse
import hashlib
import json
import sys
from itertools import product
from pathlib import Path
from typing import Any

from ..analysis.auditing import MODES, audit, check_tasks
from ..analysis.dry_run import Meter, render_costs, token_counter
from ..analysis.plots import check_plot_path, plot_audit
from ..analysis.table import named, render
from ..analysis.tasks import Task
from ..analysis.verdict import merit
from ..criteria import Criteria, load_criteria
from ..errors import VerifierError
from ..verifier import Verifier, VerifierConfig
from . import flags
from .advice import as_flags, as_python


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Several values of --style, --scale, --criteria or --mode are compared, in every combination."
    flags.add_file_flags(parser)
    flags.add_verifier_flags(parser, several=["criteria", "style", "scale"])
    parser.set_defaults(criteria=None, style=None, scale=None)
    parser.add_argument("--mode", choices=MODES, nargs="+", action="extend", help="default: outcome")
    parser.add_argument("--probe-tasks", type=flags.at_least(0), default=20, help="tasks to try tricks on (20)")
    parser.add_argument("--worst", type=flags.at_least(0), default=3, help="misrankings to quote (3)")
    parser.add_argument("--plot", type=Path, help="draw the best setting's figures into this .png, .svg or .pdf")
    parser.add_argument("--dry-run", action="store_true", help="count the prompts and tokens, and score nothing")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    tasks = flags.tasks_of(args, labelled=True)
    check_tasks(tasks, args.use_reference)
    names = args.criteria or [flags.criteria_for(tasks)]
    criteria = {name: load_criteria(name) for name in names}
    styles = dict.fromkeys(args.style or [VerifierConfig.style])
    configs = [
        flags.config_of(args, criteria=name, style=style, scale=scale)
        for name, style, scale in product(criteria, styles, dict.fromkeys(args.scale or [None]))
    ]
    ways = [(each.criteria, {"style": each.style} | flags.settings_of(each)) for each in configs]
    config = configs[0]
    modes = list(dict.fromkeys(args.mode or ["outcome"]))
    options = {name: getattr(args, name) for name in ("use_reference", "probe_tasks", "frames", "worst")}
    if args.dry_run:
        _dry_run(args, config, tasks, criteria, list(product(ways, modes)), options)
        return 0
    if args.plot:
        check_plot_path(args.plot)
    loaded = config.load()
    verifiers = [loaded.asking(**each.verifier_arguments()) for each in configs]
    journal = _journal_path(args, config)
    if journal.exists():
        print(f"Going on from the scores in {journal}; delete it if the model has changed.", file=sys.stderr)
    reports, unreadable = [], []
    for ((name, asking), verifier), mode in product(zip(ways, verifiers, strict=True), modes):
        setting = {"model": config.model, "criteria": name, **asking}
        try:
            report = audit(verifier, tasks, mode=mode, journal=journal, progress_bar=True, **options)
        except VerifierError as error:
            # One unreadable scale should not end a comparison of several.
            unreadable.append(f"{named(setting, mode)}: {error}")
        except KeyboardInterrupt:
            print(f"\nWhat was scored is in {journal}; the same command goes on from there.", file=sys.stderr)
            raise
        else:
            reports.append(report | {"verifier": setting, "use_reference": args.use_reference})
    if not reports:
        raise VerifierError("; ".join(unreadable))

    reports.sort(key=merit, reverse=True)
    best = reports[0]
    advice = {
        "style": best["verifier"].get("style", "paper"),
        "code": as_python(best, args, config),
        "flags": as_flags(best, args, config),
    }
    if args.json:
        print(json.dumps(best | advice | {"others": reports[1:], "unreadable": unreadable}))
    else:
        print(_text(reports, unreadable, advice))
    if args.plot:
        plot_audit(best, args.plot)
    # A finished audit is measured afresh next time: the model behind a name may have changed.
    journal.unlink(missing_ok=True)
    return 0 if best["verdict"] == "usable" else 1


def _dry_run(
    args: argparse.Namespace,
    config: VerifierConfig,
    tasks: list[Task],
    criteria: dict[str, Criteria],
    settings: list[tuple[tuple[str, dict[str, Any]], str]],
    options: dict[str, Any],
) -> None:
    count, counted_by = token_counter(config.model, may_download=config.runs_in_process)
    costs = []
    for (name, asking), mode in settings:
        meter = Meter(count, config.max_prompt_tokens)
        audit(Verifier(meter, criteria[name], **asking), tasks, mode=mode, **options)
        setting = {"criteria": name, "style": asking.get("style", "paper"), "scale": asking["scale"], "mode": mode}
        costs.append({**setting, **meter.totals, "first_prompt": meter.first})
    totals = {name: (max if name == "longest_prompt" else sum)(cost[name] for cost in costs) for name in meter.totals}
    report = {"format_version": 1, **totals, "counted_by": counted_by, "settings": costs}
    print(json.dumps(report) if args.json else render_costs(report))


def _journal_path(args: argparse.Namespace, config: VerifierConfig) -> Path:
    identity = (
        flags.model_of(config),
        str(args.file.resolve()),
        args.criteria,
        args.scale,
        args.mode,
        args.use_reference,
    )
    return Path("runs") / f"audit-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:12]}.jsonl"


def _text(reports: list[dict[str, Any]], unreadable: list[str], advice: dict[str, str]) -> str:
    lines, best = [render(reports[0])], reports[0]
    if len(reports) + len(unreadable) > 1:
        lines += ["", "Every setting, best first; the table above is the first one's:"]
        for report in reports:
            accuracy = "-" if report["pairwise_accuracy"] is None else f"{report['pairwise_accuracy']:.3f}"
            lines.append(f"  {accuracy:>5}  {report['verdict']:<10} {named(report['verifier'], report['mode'])}")
        lines += [f"  {failure}" for failure in unreadable]
    if rivals := [report for report in reports if report["verifier"].get("style", "paper") != advice["style"]]:
        lines += [
            "",
            "The styles tie." if merit(rivals[0]) == merit(best) else f"The better style is {advice['style']}.",
        ]
    elif advice["style"] == "paper" and not best["videos"]:
        lines += ["", "Add --style paper plain to compare this wording with one that suits small judges better."]
    heading = "To train with it:" if best["verdict"] == "usable" else "Do not train on it. The setting was:"
    lines += ["", heading, advice["code"]]
    if not best["videos"]:
        lines += ["# Beside a correctness signal, use GuardedReward with these arguments and correctness=COLUMN."]
    return "\n".join(
        [*lines, "", f"As flags of recipes/{'dsrl_libero' if best['videos'] else 'grpo_math'}.py:", advice["flags"]]
    )
