"""A verifier's settings. The constructors, `llmv` and both recipes all take them from here."""

import os
from typing import Annotated, Any, TypedDict

from ..backends.base import Analyst
from ..options import Setting, described
from ..scale import SCALES, Scale
from .styles import STYLES
from .views import VIEWS

ANALYSES = ("separate", "shared")


class VerifierSettings(TypedDict, total=False):
    style: Annotated[str, Setting("plain", "how the judge is asked", choices=STYLES)]
    scale: Annotated[str | Scale | None, Setting(None, "the score tokens; by default the style's", choices=SCALES)]
    view: Annotated[str | None, Setting(None, "how much of a completion the judge is shown", choices=VIEWS)]
    repeats: Annotated[int, Setting(1, "the paper's K; odd repeats swap a pair's slots", int, 1)]
    reasoning_tokens: Annotated[int, Setting(0, "the longest analysis before each score; 0 for none", int, 0)]
    analysis: Annotated[str, Setting("separate", "an analysis for each criterion, or one for all", choices=ANALYSES)]
    min_mass: Annotated[float, Setting(1e-3, "a score with less probability on the scale is unreadable", float, 0)]
    max_frames: Annotated[int, Setting(32, "the most steps of frames that one prompt shows", int, 2)]
    analyst: Annotated[Analyst | None, Setting(None, "another backend to write the analyses")]
    seed: Annotated[int, Setting(0, "of the analyses", int, 0)]
    cache: Annotated[str | os.PathLike[str] | None, Setting(None, "an SQLite file of scores, which runs may share")]


def divided(settings: Any) -> tuple[Any, Any]:
    """The verifier's own settings, and the backend's."""
    own = {name: value for name, value in settings.items() if name in described(VerifierSettings)}
    return own, {name: value for name, value in settings.items() if name not in own}
