"""The contract between the verifier and whatever runs the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from ..errors import VerifierError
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

    Two hints help a backend to save work, and never change what is asked. Prompts of one `group` share a task.
    The first `stem` parts are the prompt's stem, a prefix that will come again in the session's next call.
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
        """The user turn without its frames."""
        return "".join(p.text if isinstance(p, Excerpt) else p for p in self.parts if not isinstance(p, Frame))


@dataclass(frozen=True)
class Reading:
    """A probability for each score, worst first, and the share of the model's belief that fell on the scale.

    `probabilities` need not sum to one: the verifier renormalises them. `error_bound` is how far scores
    that the engine did not report could move the expected score. `shortened` says that the model read
    less than the whole prompt; a backend that cannot say so must refuse a prompt that is too long.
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


class Refused(VerifierError):
    """Sending the same request again would not help. `status` and `said` are the server's, if it was who refused."""

    def __init__(self, message: str, status: int | None = None, said: str = "") -> None:
        super().__init__(message)
        self.status, self.said = status, said


class PromptRefused(Refused):
    """The fault lies with one prompt: it is too long, was flagged, or got no score. Others may still be scored."""


@runtime_checkable
class Backend(Protocol):
    """Anything with `read`. It may also follow any of the other protocols here; `check_backend` tries them all.

    If `read` or `analyse` takes the keyword `finished`, it is given a dictionary to fill with each result by its
    index. A score cache keeps what is in there when the call fails.
    """

    def read(self, prompts: Sequence[Prompt], scale: Scale) -> Sequence[Reading]:
        """Give one reading a prompt, in order, or raise `VerifierError`."""


@runtime_checkable
class Analyst(Protocol):
    """Anything that can write an analysis. It needs no logprobs."""

    def analyse(self, prompts: Sequence[Prompt], max_tokens: int, seeds: Sequence[int]) -> Sequence[Analysis]:
        """Sample a reply to each prompt at temperature 1, from its seed, or raise `VerifierError`."""


@runtime_checkable
class ChecksScale(Protocol):
    def check_scale(self, scale: Scale) -> None:
        """Raise now if the model cannot answer on `scale`."""


@runtime_checkable
class ChecksFrames(Protocol):
    def check_frames(self) -> None:
        """Raise `ValueError` now if the model cannot see frames."""


@runtime_checkable
class KeepsStems(Protocol):
    def session(self) -> Backend:
        """Give a backend that keeps each prompt's stem computed until its next call."""


@runtime_checkable
class Connects(Protocol):
    def connect(self) -> None:
        """Reach the server now, so that an analyst's wrong address or key shows before any training."""


@runtime_checkable
class Identified(Protocol):
    @property
    def identity(self) -> str | None:
        """Names the model and every setting that changes its replies. A score cache needs it."""


@runtime_checkable
class Replaceable(Identified, Protocol):
    def weights_version(self) -> str:
        """Tell apart weights that have the same identity. A server is asked now, and may get a new identity."""


def sessions(backend: Backend, sizes: Sequence[float]) -> Iterator[tuple[list[int], Backend]]:
    """Split groups that are asked about in several rounds into batches, and give each batch a backend to ask.

    `sizes` has the number of characters in each group's task and attempts, or `math.inf` for a group with frames.
    A session holds its groups' stems from one round to the next, so it takes only as many groups as fit in its
    backend's `session_characters`, and always at least one. A backend without sessions takes all groups at once.
    """
    if not isinstance(backend, KeepsStems):
        yield list(range(len(sizes))), backend
        return
    capacity = getattr(backend, "session_characters", 0)
    batch: list[int] = []
    used = 0.0
    for index, size in enumerate(sizes):
        if batch and used + size >= capacity:
            yield batch, backend.session()
            batch, used = [], 0.0
        batch.append(index)
        used += size
    if batch:
        yield batch, backend.session()
