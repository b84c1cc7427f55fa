"""The contract between the verifier and whatever runs the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from ..scale import Scale
from ..trajectory import Frame


@dataclass(frozen=True)
class Excerpt:
    """Text from a user or a policy, which a backend may shorten to fit the context."""

    text: str


Part = str | Excerpt | Frame


@dataclass(frozen=True)
class Prompt:
    """One user turn and the start of the reply. The score is the token that follows `prefill`.

    Two hints help a backend to save work, and never change what is asked: prompts of one `group` belong
    together, and the first `stem` parts will come again in the session's next call.
    """

    parts: tuple[Part, ...]
    prefill: str
    group: int = 0
    stem: int = 0

    @property
    def frames(self) -> list[Frame]:
        return [part for part in self.parts if isinstance(part, Frame)]

    @property
    def text(self) -> str:
        """The user turn, less its frames."""
        return "".join(p.text if isinstance(p, Excerpt) else p for p in self.parts if not isinstance(p, Frame))


@dataclass(frozen=True)
class Reading:
    """A probability for each score, worst first, and the share of the model's belief that fell on the scale.

    `probabilities` need not sum to one: the verifier renormalises them. `error_bound` is how far scores
    that the engine did not report could move the expected score.
    """

    probabilities: Sequence[float]
    mass: float
    prompt_tokens: int = 0
    computed_tokens: int = 0
    shortened: bool = False
    output_tokens: int = 0
    error_bound: float = 0.0


@dataclass(frozen=True)
class Analysis:
    """What a model wrote before it would give a score. `cut_off` says that it ran out of tokens."""

    text: str
    prompt_tokens: int = 0
    computed_tokens: int = 0
    output_tokens: int = 0
    cut_off: bool = False


@runtime_checkable
class Backend(Protocol):
    """Anything with `read`. The verifier also uses these methods where they exist:

    - `check_scale(scale)` and `check_frames()` raise `ValueError` if the model cannot serve them.
    - `session()` gives a backend that keeps each prompt's stem computed until its next call.
    - `analyse`, as in `Analyst`, allows `reasoning_tokens`.
    - `identity`, a string that names the model and every setting that changes its replies, allows a `cache`.
    """

    def read(self, prompts: Sequence[Prompt], scale: Scale) -> Sequence[Reading]:
        """Give one reading a prompt, in order, or raise `VerifierError`."""
        ...


@runtime_checkable
class Analyst(Protocol):
    """Anything that can write an analysis. It needs no logprobs."""

    def analyse(self, prompts: Sequence[Prompt], max_tokens: int, seeds: Sequence[int]) -> Sequence[Analysis]:
        """Sample a reply to each prompt at temperature 1, from its seed, or raise `VerifierError`."""
        ...
