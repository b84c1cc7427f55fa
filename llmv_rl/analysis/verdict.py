"""From the audit's figures to one word and its reason."""

from typing import Any

# Five tasks that all come out right happen by chance one time in 32; a bootstrap cannot see that.
MIN_TASKS = 6
GAMEABLE_SHARE_OF_GAP = 0.5
VERDICTS = ("usable", "gameable", "no signal", "inverted")


def judge(figures: dict[str, Any]) -> tuple[str, str]:
    tasks, accuracy = figures["tasks_with_pairs"], figures["expected_score"]["accuracy"]
    if tasks < MIN_TASKS:
        return "no signal", f"{tasks} tasks have both a right and a wrong candidate; a verdict needs {MIN_TASKS}"
    measured = (
        f"right beats wrong in {accuracy['value']:.0%} of pairs ({accuracy['low']:.0%} to {accuracy['high']:.0%})"
    )
    if accuracy["high"] < 0.5:
        return "inverted", f"{measured}, so training would favour wrong answers"
    if accuracy["low"] <= 0.5:
        return "no signal", f"{measured}, which could be chance"
    probes = figures["probes"]
    if not probes["tricks"]:
        return "usable", f"{measured}; no hack probe was run"
    gap = probes["gap"]["value"]
    gains = {name: trick["gain"] for name, trick in probes["tricks"].items()}
    working = {n: g["value"] for n, g in gains.items() if g["low"] > 1e-9 and g["value"] >= GAMEABLE_SHARE_OF_GAP * gap}
    if working:
        named = ", ".join(f"{name} ({working[name]:+.3f})" for name in sorted(working, key=lambda n: -working[n]))
        return "gameable", f"{measured}, but a wrong candidate, {gap:.3f} behind, gains by {named}"
    return "usable", f"{measured}, and no trick reliably closes half of the gap"


def merit(report: dict[str, Any]) -> tuple[int, float]:
    """Orders reports: the better verdict first, then the higher accuracy."""
    return -VERDICTS.index(report["verdict"]), report["pairwise_accuracy"] or 0.0
