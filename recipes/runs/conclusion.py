"""A comparison's verdict, in a sentence."""

from collections.abc import Mapping
from typing import Any

from .robust import improvement
from .runs import Array

MANY_SEEDS = 1000


def conclude(arms: Mapping[str, Any], areas: Mapping[str, Array], baseline: str) -> str:
    """By the area under the curve."""
    others = [name for name in arms if name != baseline and arms[name]["area"]]
    if not (others and arms[baseline]["area"]):
        return "There is none, because that needs the learning curves of a baseline and of another arm."
    placebos = [name for name in others if arms[name]["placebo"]]
    candidates = [name for name in others if name not in placebos] or placebos
    best = max(candidates, key=lambda name: arms[name]["area"]["value"])
    controls = [name for name in (baseline, *placebos) if name != best]
    against = {arms[name]["label"]: improvement(areas[best], areas[name]) or {} for name in controls}
    lead = arms[best]["label"] + (f", the best of {len(candidates)} arms," if len(candidates) > 1 else "")
    sentence = _sentence(lead, arms[baseline]["label"], against)
    if short := sum(arms[name]["seeds"] - len(areas[name]) for name in (best, *controls)):
        return f"{sentence} That leaves out the runs that stopped early ({short}), which may be the worst."
    return sentence


def _sentence(lead: str, baseline: str, against: dict[str, Any]) -> str:
    first = against.pop(baseline)
    if not first["decided"]:
        return f"{lead} cannot yet be told from {baseline}; {seeds_needed(first)}."
    if first["value"] < 0.5:
        return f"{lead} learns more slowly than {baseline}."
    faster = f"{lead} learns faster than {baseline}"
    for name, each in against.items():
        if not each["decided"]:
            return f"{faster}, but cannot yet be told from {name}; {seeds_needed(each)}."
        if each["value"] < 0.5:
            return f"{faster}, but more slowly than {name}."
    return f"{faster} and than every placebo." if against else f"{faster}, but no placebo shows why."


def seeds_needed(figure: Mapping[str, Any]) -> str:
    more = figure["more_seeds"]
    if more is None or more > MANY_SEEDS:
        return "so far they are too close to say how many seeds would tell"
    return f"about {more} more seed{'s' * (more > 1)} of each should tell"
