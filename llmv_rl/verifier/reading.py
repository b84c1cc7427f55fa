"""Reading probabilities from a backend or the cache, and deciding whether the judge really answered."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from ..backends.base import Backend, Reading
from ..backends.check import read_checked
from ..errors import VerifierError, VerifierWarning
from ..scale import Scale
from ..usage import Usage
from .cache import ScoreCache, read_through_cache
from .prompts import Query

# A judge that puts less of its probability on the scale has not answered, and the attempt gets the worst grade.
# From five times as much, its answer counts in full. Both fall with a `min_mass` that is below its default.
UNANSWERED_MASS = 0.01
# So many prompts with no answer among them show a judge that cannot use the scale.
UNANSWERED_BATCH = 4
LOW_MEAN_MASS = 0.5


class Reader:
    """Reads each distinct query once, and lets no unreadable score through."""

    def __init__(self, min_mass: float, cache: ScoreCache | None = None, identity: str | None = None) -> None:
        self.min_mass = min_mass
        self.cache = cache
        self._identity = identity
        self._unanswered_mass = min(UNANSWERED_MASS, 10 * min_mass)
        self._warned_of_low_mass = False

    def read(self, backend: Backend, queries: Sequence[Query], costs: list[Usage]) -> dict[Query, Reading]:
        """Read `queries` in one batch a scale, and add what each cost to its group's entry in `costs`."""
        by_scale: dict[Scale, list[Query]] = {}
        for query in dict.fromkeys(queries):
            by_scale.setdefault(query.scale, []).append(query)

        readings = {}
        for scale, batch in by_scale.items():
            prompts = [query.prompt for query in batch]
            if self.cache is None:
                read, hits = read_checked(backend, prompts, scale, self.min_mass), set[int]()
            else:
                read, hits = read_through_cache(self.cache, backend, self._identity, prompts, scale, self.min_mass)
            for index, (query, reading) in enumerate(zip(batch, read, strict=True)):
                readings[query] = replace(reading, shortened=True) if query.drops_frames else reading
                costs[query.prompt.group] += _cost(readings[query], cached=index in hits)
        self._check_masses([reading.mass for reading in readings.values()])
        return readings

    def answered_share(self, reading: Reading) -> float:
        """How far a reading counts, from 0 to 1, given how much of the judge's probability fell on the scale."""
        if reading.mass >= 5 * self._unanswered_mass:
            return 1.0
        return max(0.0, (reading.mass - self._unanswered_mass) / (4 * self._unanswered_mass))

    def _check_masses(self, masses: Sequence[float]) -> None:
        if len(masses) >= UNANSWERED_BATCH and max(masses) <= self._unanswered_mass:
            raise VerifierError(
                f"unreadable scores: at most {max(masses):.2g} of the model's probability is on the scale, in all "
                f"{len(masses)} prompts; try another scale or model, or lower min_mass to read them anyway"
            )
        if masses and fmean(masses) < LOW_MEAN_MASS and not self._warned_of_low_mass:
            self._warned_of_low_mass = True
            message = f"only {fmean(masses):.0%} of the verifier's probability is on the scale"
            warnings.warn(f"{message}; try another scale or model", VerifierWarning, stacklevel=2)


def _cost(reading: Reading, cached: bool) -> Usage:
    return Usage(
        prompts=1,
        mass=reading.mass,
        shortened=int(reading.shortened),
        prompt_tokens=reading.prompt_tokens,
        computed_tokens=reading.computed_tokens,
        output_tokens=reading.output_tokens,
        cache_hits=int(cached),
        error_bound=reading.error_bound,
    )
