"""Questions become scores. Other layers use only what is named here."""

from .config import TournamentConfig, VerifierConfig
from .prompts import STYLES
from .schedules import SCHEDULES, TournamentRules
from .scoring import Explanation, Scores
from .tournament import Ranking, TournamentResult
from .verifier import Tracker, Verifier

__all__ = [
    "SCHEDULES",
    "STYLES",
    "Explanation",
    "Ranking",
    "Scores",
    "TournamentConfig",
    "TournamentResult",
    "TournamentRules",
    "Tracker",
    "Verifier",
    "VerifierConfig",
]
