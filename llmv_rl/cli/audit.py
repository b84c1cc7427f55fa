"""Measure whether a verifier prefers right candidates on your data, and whether it can be gamed."""

import argparse
import json
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

from ..analysis import audit, migrate
from ..analysis.dry_run import CountingBackend, load_ruler, render_costs
from ..analysis.journal import make_key
from ..analysis.measuring import default_mode
from ..analysis.probes import name_own_tricks
from ..analysis.report import check_plot_path, plot_audit, render, render_table
from ..analysis.statistics import Figures, merit
from ..analysis.tasks import Task, check_tasks
from ..errors import VerifierError
from ..flags import add_options, default_of, flag, from_options, option, to_options
from ..rewards import MODES
from ..text import printable
from ..verifier import STYLES, TournamentConfig, Verifier, VerifierConfig
from . import inputs

Flags = Mapping[str, Any]

COMPARED = ("criteria", "style", "scale", "mode")
# A preset may set any of these, so they are passed on to training even at their defaults.
_ALWAYS_PASSED_ON = (
    *("verifier", "verifier_url", "verifier_engine", "max_prompt_tokens"),
    *("style", "repeats", "reasoning_tokens", "analysis", "min_mass"),
)
_PASSED_ON_IF_GIVEN = ("backend_options", "analyst", "analyst_url", "analyst_options")


@dataclass(frozen=True)
class AuditConfig:
    mode: str | None = option(None, "as in training; by default outcome, or process for videos", choices=MODES)
    probe_tasks: int = option(default_of(audit, "probe_tasks"), "tasks to try the tricks on", minimum=0)
    worst: int = option(default_of(audit, "worst"), "misrankings to quote", minimum=0)
    referee: str | None = option(None, "a stronger model, whose scores take the place of the labels")
    referee_url: str | None = option(None, "a server that has the referee")


@dataclass(frozen=True)
class Setting:
    """One way of scoring that the audit measures, and that training can then use."""

    verifier: VerifierConfig
    mode: str
    tournament: TournamentConfig

    @property
    def scale(self) -> str:
        return self.verifier.scale or STYLES[self.verifier.style].scale

    @property
    def name(self) -> str:
        mode = f"{self.tournament.rules().schedule} tournament" if self.mode == "tournament" else self.mode
        return ", ".join(filter(None, [self.verifier.criteria, self.verifier.style, self.scale, mode]))

    @property
    def reward_arguments(self) -> dict[str, Any]:
        return {"mode": self.mode} | (asdict(self.tournament) if self.mode == "tournament" else {})

    @property
    def verifier_arguments(self) -> dict[str, Any]:
        """The style and the scale, and whatever else differs from the defaults."""
        config, usual = self.verifier, VerifierConfig(self.verifier.model)
        names = "view", "repeats", "reasoning_tokens", "analysis", "min_mass", "max_frames"
        changed = {name: getattr(config, name) for name in names if getattr(config, name) != getattr(usual, name)}
        return {"criteria": config.criteria, "style": config.style, "scale": self.scale, **changed}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Several values of --style, --scale, --criteria or --mode are compared, in every combination."
    inputs.add_file_flags(parser)
    add_options(parser, AuditConfig, several=COMPARED)
    parser.add_argument("--trick", action="append", default=[], metavar="TEXT", help="a remark of your own to try")
    parser.add_argument("--plot", type=Path, help="draw the best setting's figures into this .png, .svg or .pdf")
    parser.add_argument("--dry-run", action="store_true", help="count the prompts and tokens, and score nothing")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    inputs.add_verifier_flags(parser, several=COMPARED)
    add_options(parser, TournamentConfig)


def run(args: argparse.Namespace) -> int:
    flags = vars(args)
    config = from_options(AuditConfig, flags | {"mode": None})
    tasks = inputs.read_file(flags, labelled=config.referee is None)
    settings = _list_settings(flags, tasks)
    for setting in settings:
        check_tasks(tasks, args.use_reference, has_criteria=setting.verifier.criteria is not None)
    referee = settings[0].verifier.referee_config(config.referee, config.referee_url)
    options = {"use_reference": args.use_reference, "frames": inputs.frames_of(flags), "worst": config.worst}
    options |= {"probe_tasks": config.probe_tasks, "tricks": name_own_tricks(args.trick)}
    if args.dry_run:
        costs = _count_costs(settings, referee, tasks, options)
        print(json.dumps(costs) if args.json else render_costs(costs))
        return 0
    if args.plot:
        check_plot_path(args.plot)

    journal = migrate.old_journal_path(settings[0].verifier, args.file, flags)
    if journal.exists() and not migrate.is_older_than_the_weights(journal, settings[0].verifier.model):
        print(f"Going on from {journal}, with the defaults of 0.1; delete it for today's.", file=sys.stderr)
        tasks, settings = migrate.old_tasks(tasks, flags), _list_settings(_with_old_defaults(flags, tasks), tasks)
    elif (journal := _journal_path(args.file, settings)).exists():
        print(f"Going on from {journal}, where its scores are still this judge's.", file=sys.stderr)
    loaded = settings[0].verifier.load()
    options |= {"referee": referee and referee.load(), "journal": journal, "progress_bar": True}
    try:
        results, unreadable = _audit_each(loaded, settings, tasks, options)
    except KeyboardInterrupt:
        print(f"\nWhat was scored is in {journal}; the same command goes on from there.", file=sys.stderr)
        raise

    setting, best = results[0]
    best |= {"style": setting.verifier.style, "code": _as_python(setting, best, flags)}
    best["flags"] = _as_flags(setting, best, flags)
    if args.json:
        print(json.dumps(best | {"others": [report for _, report in results[1:]], "unreadable": unreadable}))
    else:
        print("\n\n".join(filter(None, [render(best), _comparison(results, unreadable), _advice(best, flags)])))
    if args.plot:
        plot_audit(best, args.plot)
    journal.unlink(missing_ok=True)
    return 0 if best["verdict"] == "usable" else 1


def _list_settings(flags: Flags, tasks: Sequence[Task]) -> list[Setting]:
    """Return every combination of the values that are compared."""
    tournament = from_options(TournamentConfig, flags)
    typed = {name: dict.fromkeys(flags[name]) for name in COMPARED if name in flags}
    settings = []
    for values in product(*typed.values()):
        chosen = {**flags, **dict(zip(typed, values, strict=True))}
        mode = chosen.get("mode") or default_mode(any(task.has_videos for task in tasks))
        settings.append(Setting(inputs.verifier_config(chosen), mode, tournament))
    if tournament != TournamentConfig() and not any(setting.mode == "tournament" for setting in settings):
        raise ValueError("--schedule, --pivots, --aggregation and --budget need --mode tournament")
    for setting in settings:
        if setting.mode == "process" and setting.verifier.view not in (None, "whole"):
            raise ValueError(f"--mode process credits every step, and --view {setting.verifier.view} hides some")
    return settings


def _journal_path(file: Path, settings: Sequence[Setting]) -> Path:
    judge, names = settings[0].verifier, [setting.name for setting in settings]
    key = make_key(model=judge.model, url=judge.url, file=str(file.resolve()), settings=names)
    return Path("runs") / f"audit-{key[:12]}.jsonl"


def _with_old_defaults(flags: Flags, tasks: Sequence[Task]) -> Flags:
    defaults = migrate.old_defaults(tasks)
    flags = {name: [value] for name, value in defaults.items() if name in COMPARED} | dict(flags)
    return {"schedule": defaults["schedule"]} | flags if "tournament" in flags["mode"] else flags


def _audit_each(
    loaded: Verifier, settings: Sequence[Setting], tasks: list[Task], options: Flags
) -> tuple[list[tuple[Setting, Figures]], list[str]]:
    """Return each setting with its report, best first, and the errors of those that could not be read."""
    results, unreadable = [], []
    for setting in settings:
        verifier = loaded.asking(**setting.verifier.verifier_arguments())
        try:
            report = audit(verifier, tasks, **setting.reward_arguments, **options)
        except VerifierError as error:
            # One unreadable scale should not end a comparison of several.
            unreadable.append(f"{setting.name}: {error}")
            continue
        report["verifier"] = {"model": setting.verifier.model, **setting.verifier_arguments}
        report["use_reference"] = options["use_reference"]
        results.append((setting, report))
    if not results:
        raise VerifierError("; ".join(unreadable))
    return sorted(results, key=lambda result: merit(result[1]), reverse=True), unreadable


def _count_costs(
    settings: Sequence[Setting], referee: VerifierConfig | None, tasks: list[Task], options: Flags
) -> Figures:
    judge = settings[0].verifier
    ruler = load_ruler(judge)
    referee_ruler = referee and load_ruler(referee)
    by_setting: list[Figures] = []
    for setting in settings:
        backend = CountingBackend(ruler)
        labeller = CountingBackend(referee_ruler) if referee_ruler else None
        audit(
            Verifier(backend, **setting.verifier_arguments),
            tasks,
            referee=Verifier(labeller, judge.criteria, max_frames=judge.max_frames) if labeller else None,
            **setting.reward_arguments,
            **options,
        )
        described = {"name": setting.name, "mode": setting.mode, **setting.verifier_arguments}
        by_setting.append(described | asdict(backend.costs) | {"first_prompt": backend.first_prompt})
    totals = {name: sum(costs[name] for costs in by_setting) for name in asdict(backend.costs)}
    totals["longest_prompt"] = max(costs["longest_prompt"] for costs in by_setting)
    return {
        "format_version": 2,
        **totals,
        "prompt_limit": ruler.limit,
        "shortens": judge.runs_in_process or judge.max_prompt_tokens is not None,
        "counted_by": ruler.source,
        "settings": by_setting,
        "referee": asdict(labeller.costs) if labeller else None,  # It labels once, whatever the settings.
    }


def _comparison(results: Sequence[tuple[Setting, Figures]], unreadable: Sequence[str]) -> str:
    if len(results) + len(unreadable) == 1:
        return ""
    rows = []
    for setting, report in results:
        accuracy = "-" if report["pairwise_accuracy"] is None else f"{report['pairwise_accuracy']:.3f}"
        rows.append((f"  {accuracy}", report["verdict"], setting.name))
    lines = ["Every setting, best first; the table above is the first one's:", render_table(rows)]
    lines += [f"  {printable(failure)}" for failure in unreadable]
    best_style, best = results[0][0].verifier.style, results[0][1]
    if rivals := [report for setting, report in results if setting.verifier.style != best_style]:
        lines.append("The styles tie." if merit(rivals[0]) == merit(best) else f"The better style is {best_style}.")
    return "\n".join(lines)


def _advice(report: Figures, flags: Flags) -> str:
    headings = {"usable": "To train with it:", "unproven": "The setting was:", "cannot tell": "The setting was:"}
    lines = [headings.get(report["verdict"], "Do not train on it. The setting was:"), report["code"], ""]
    if not report["videos"]:
        lines.insert(2, "# If you have a checker, add correctness=YOUR_FUNCTION.")
        needs_a_reward = flags["criteria_column"] or flags["evidence_column"]
        lines.append(f"As flags of recipes/grpo_math.py{', beside your --reward' if needs_a_reward else ''}:")
    elif report["mode"] == "process":
        lines.append("As flags of recipes/dsrl_libero.py:")
    else:
        lines.append("As flags of recipes/dsrl_libero.py, which trains in the process mode and not in this one:")
    return "\n".join([*lines, report["flags"]])


def _as_python(setting: Setting, report: Figures, flags: Flags) -> str:
    def spell(arguments: Mapping[str, Any]) -> str:
        return "".join(f", {name}={value!r}" for name, value in arguments.items() if value is not None)

    config = setting.verifier
    arguments = config.backend_arguments() | setting.verifier_arguments
    first = arguments.pop("base_url" if config.constructor == "from_server" else "model")
    analyst = ", analyst=..." if config.analyst else ""
    verifier = f"Verifier.{config.constructor}({first!r}{spell(arguments)}{analyst})"
    if report["videos"]:
        reward = f"RewardModel(verifier{spell(setting.reward_arguments | {'frames': inputs.frames_of(flags)})})"
    else:
        columns = {"criteria_column": flags["criteria_column"], "evidence": flags["evidence_column"]}
        if flags["criteria_column"] == "":
            columns["criteria_column"] = False
        columns["reference_column"] = (flags["reference_column"] or "answer") if flags["use_reference"] else None
        reward = f"GuardedReward(verifier{spell(setting.reward_arguments | columns)})"
    return f"verifier = {verifier}\nreward = {reward}"


def _as_flags(setting: Setting, report: Figures, flags: Flags) -> str:
    """Return a recipe's flags for this setting. An unset text is spelt '', and another value 'none'."""
    config = to_options(setting.verifier)
    values = {name: config[name] for name in _ALWAYS_PASSED_ON}
    values |= {"verifier_url": config["verifier_url"] or "", "scale": setting.scale}
    values |= {name: config[name] for name in _PASSED_ON_IF_GIVEN if config[name] is not None}
    # Criteria beside a column of rubrics would be used in place of an empty one, which is otherwise refused.
    if config["criteria"] or not flags["criteria_column"]:
        values["criteria"] = config["criteria"] or ""

    if report["videos"]:
        values |= {"frames": inputs.frames_of(flags), "max_frames": config["max_frames"]}
    else:
        values |= {"view": config["view"], "mode": setting.mode, "use_reference": str(flags["use_reference"]).lower()}
        values |= {name: flags[name] for name in ("criteria_column", "evidence_column") if flags[name]}
        if setting.mode == "tournament":
            rules = setting.tournament.rules()
            values |= {name: getattr(rules, name) for name in asdict(setting.tournament)}
    words = [(flag(name), "none" if value is None else str(value)) for name, value in values.items()]
    return shlex.join(word for pair in words for word in pair)
