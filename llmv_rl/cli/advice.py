"""An audited setting, written out as Python and as a recipe's flags."""

import argparse
import shlex
from typing import Any

from ..flags import to_options
from ..verifier import VerifierConfig

# The flags that say where the verifier runs.
_WHERE = ("verifier_url", "backend_options", "max_prompt_tokens", "analyst", "analyst_url", "analyst_options")


def as_python(report: dict[str, Any], args: argparse.Namespace, config: VerifierConfig) -> str:
    constructor, backend = config.constructor, config.backend_arguments()
    settings = backend | report["verifier"]
    first = settings.pop("base_url" if constructor == "from_server" else "model")
    arguments = ", ".join(f"{name}={value!r}" for name, value in settings.items())
    if config.analyst:
        arguments += ", analyst=..."
    reference = ", reference_column='answer'" if report["use_reference"] else ""
    if args.criteria_column:
        reference += f", criteria_column={args.criteria_column!r}"
    if args.evidence_column:
        reference += f", evidence={args.evidence_column!r}"
    reward = f"VerifierReward(verifier, mode={report['mode']!r}{reference})"
    if report["videos"]:
        reward = "RewardModel(verifier, mode='process')"
    return f"verifier = Verifier.{constructor}({first!r}, {arguments})\nreward = {reward}"


def as_flags(report: dict[str, Any], args: argparse.Namespace, config: VerifierConfig) -> str:
    """Defaults are spelt out too, since a preset has others."""
    setting = report["verifier"]
    values = {"verifier": config.model, "verifier_engine": None if config.engine == "auto" else config.engine}
    values |= {name: to_options(config)[name] for name in _WHERE}
    values |= {"style": setting.get("style", "paper"), "scale": setting["scale"], "criteria": setting["criteria"]}
    values |= {"repeats": config.repeats, "reasoning_tokens": config.reasoning_tokens}
    values["analysis"] = config.analysis if config.reasoning_tokens else None
    if report["videos"]:
        values["frames"] = args.frames
    else:
        values |= {"mode": report["mode"], "use_reference": str(report["use_reference"]).lower(), "view": config.view}
        values["min_mass"] = config.min_mass
    given = [(f"--{name.replace('_', '-')}", str(value)) for name, value in values.items() if value is not None]
    return shlex.join(word for pair in given for word in pair)
