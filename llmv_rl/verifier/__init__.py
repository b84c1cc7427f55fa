"""Questions become scores. Other layers use only what is named here."""

from .config import TournamentConfig, VerifierConfig
from .explanation import Explanation
from .reader import Scores
from .schedules import TournamentRules
from .styles import STYLES
from .tournament import SCHEDULES, Ranking
from .verifier import Tracker, Verifier

__all__ = [
    "SCHEDULES",
    "STYLES",
    "Explanation",
    "Ranking",
    "Scores",
    "TournamentConfig",
    "TournamentRules",
    "Tracker",
    "Verifier",
    "VerifierConfig",
]
