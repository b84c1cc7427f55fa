"""A trajectory and its steps: text, the turns of a conversation, or frames from one camera or several."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .criteria import Criteria, load_criteria
from .text import find_passages

MAX_CHARACTERS = 5_000_000
MAX_FRAME_SIDE = 8192
MAX_PROGRESS_STEPS = 2000
MAX_PROGRESS_CHARACTERS = 100_000_000

# The role of the turns that the policy wrote.
POLICY = "assistant"


@dataclass(frozen=True)
class Frame:
    """An RGB image that compares and hashes by content, and by its camera's name if it has one."""

    digest: str
    pixels: NDArray[np.uint8] = field(compare=False, repr=False)
    camera: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Thinking:
    """The policy's chain of thought, as opposed to its reply."""

    text: str


@dataclass(frozen=True)
class Call:
    """A call of the tool `name`. `text` is its arguments."""

    name: str
    text: str


Block = str | Thinking | Call | Frame


@dataclass(frozen=True)
class Turn:
    """One message. `name` says which tool answered, and `cut_off` that generation stopped at its length limit."""

    role: str
    content: tuple[Block, ...]
    name: str | None = None
    cut_off: bool = False

    @property
    def reply(self) -> str:
        """The message's text, without its thinking and its calls."""
        return "\n\n".join(block for block in self.content if isinstance(block, str))


Step = str | Turn | tuple[Frame, ...]
Task = str | tuple[Turn, ...]


@dataclass(frozen=True, eq=False)
class Trajectory:
    """One attempt at a task.

    A step is text, a frame, or a tuple or dictionary of frames from several cameras. `success` is the
    environment's verdict, which the verifier never sees. `terminated` says that the episode reached a final
    state, as opposed to being cut off; it defaults to `success`. `criteria` take the place of the verifier's own.
    `evidence` is text that the verifier sees and the policy did not write, such as the output of tests.
    `images` belong to the task.

    >>> Trajectory("What is 2 + 3?", "It is 5.", reference=5).reference
    '5'
    """

    task: Task
    steps: Sequence[Any]
    reference: str | None = None
    success: bool | None = None
    terminated: bool | None = None
    criteria: Any = field(default=None, kw_only=True)
    evidence: str | None = field(default=None, kw_only=True)
    images: Sequence[Any] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        is_conversation = isinstance(self.task, tuple) and all(isinstance(turn, Turn) for turn in self.task)
        if not (isinstance(self.task, str) or is_conversation):
            raise ValueError(f"task must be a string, not {type(self.task).__name__}")
        if not isinstance(self.evidence, str | None):
            raise ValueError(f"evidence must be a string, not {type(self.evidence).__name__}")
        if isinstance(self.steps, str | Turn) or _is_one_frame(self.steps):
            object.__setattr__(self, "steps", (self.steps,))
        if isinstance(self.steps, bytes | Mapping) or not hasattr(self.steps, "__len__"):
            raise ValueError(f"steps must be text or a sequence of steps, not {type(self.steps).__name__}")
        if self.criteria is not None:
            object.__setattr__(self, "criteria", load_criteria(self.criteria))
        object.__setattr__(self, "reference", _reference_text(self.reference))

    @property
    def is_text(self) -> bool:
        return all(isinstance(step, str | Turn) for step in self.steps)


@dataclass(frozen=True, eq=False)
class SplitText(Trajectory):
    """A completion that has been cut into steps for the process mode.

    `steps` has the text of each step, and `prefixes` has the completion's turns as they stand after it. The verifier
    reads the prefixes, so where a completion was cut cannot move a score.
    """

    prefixes: Sequence[tuple[Turn, ...]] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class Attempt:
    """What the verifier may see of a trajectory. Attempts that look the same are equal, and are scored once."""

    task: Task
    steps: tuple[Step, ...]
    reference: str | None = None
    criteria: Criteria | None = field(default=None, hash=False)
    evidence: str | None = None
    images: tuple[Frame, ...] = ()

    def __post_init__(self) -> None:
        if self.size > MAX_CHARACTERS:
            raise ValueError(f"a trajectory of {self.size:,} characters is over the limit of {MAX_CHARACTERS:,}")

    @classmethod
    def of(cls, trajectory: Trajectory, steps: Sequence[Any] | None = None) -> "Attempt":
        """Check and copy `trajectory`, with other `steps` if those are given."""
        if steps is None:
            steps = trajectory.prefixes[-1] if isinstance(trajectory, SplitText) else trajectory.steps
        return cls(
            trajectory.task,
            tuple(as_step(step) for step in steps),
            trajectory.reference,
            trajectory.criteria,
            trajectory.evidence,
            tuple(as_frame(image) for image in trajectory.images),
        )

    @property
    def size(self) -> int:
        """The number of characters in all of its text."""
        return count_characters((self.task, self.reference, self.evidence, self.steps))

    @property
    def has_frames(self) -> bool:
        in_turns = (block for step in self.steps if isinstance(step, Turn) for block in step.content)
        in_steps = any(isinstance(step, tuple) for step in self.steps)
        return bool(self.images) or in_steps or any(isinstance(block, Frame) for block in in_turns)

    def labelled_images(self) -> list[Step]:
        """The task's images as steps, each after its label."""
        steps: list[Step] = []
        for number, image in enumerate(self.images, 1):
            steps += [f"[image {number} of the task]", (image,)]
        return steps

    def prefixes(self) -> list["Attempt"]:
        """The attempt after each of its steps. None holds a later step, so no score can depend on one."""
        count = len(self.steps)
        characters = sum(count_characters(step) * (count - index) for index, step in enumerate(self.steps))
        if count > MAX_PROGRESS_STEPS or characters > MAX_PROGRESS_CHARACTERS:
            raise ValueError(
                f"progress takes at most {MAX_PROGRESS_STEPS:,} steps and {MAX_PROGRESS_CHARACTERS:,} characters over "
                f"all prefixes, not {count:,} and {characters:,}; sample or merge steps"
            )
        return [replace(self, steps=self.steps[: end + 1]) for end in range(count)]

    def fingerprint(self) -> bytes:
        """A digest of the content. It seats tournaments, and so decides what a stored cache holds: never change it."""
        task = ascii(self.task) if isinstance(self.task, str) else _spell_steps(self.task)
        steps = _spell_steps([*self.labelled_images(), *self.steps])
        content = f"Attempt(task={task}, steps={steps}, reference={self.reference!a})"
        if self.evidence is not None:
            content += ascii(self.evidence)
        return hashlib.sha256(content.encode()).digest()


def _spell_steps(steps: Sequence[Step]) -> str:
    spelt = []
    for step in steps:
        if isinstance(step, tuple):
            spelt.append(_spell_tuple([f"Frame(digest={frame.digest!a})" for frame in step]))
        elif isinstance(step, str):
            spelt.append(ascii(step))
        else:
            speaker = "" if step.role == POLICY else f"[{step.role} {step.name}] "
            spelt.append(ascii(speaker + "\n\n".join(map(_spell_block, step.content))))
    return _spell_tuple(spelt)


def _spell_block(block: Block) -> str:
    if isinstance(block, Thinking):
        return f"<think>\n{block.text}\n</think>"
    if isinstance(block, Call):
        return f"[call {block.name}] {block.text}"
    return block if isinstance(block, str) else block.digest


def _spell_tuple(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def text_of(content: Any) -> str:
    """All the text of a block, a turn, a step or a task, without markup. It is for counting and for display."""
    if isinstance(content, Turn):
        return text_of(content.content)
    if isinstance(content, tuple | list):
        return "\n\n".join(text for part in content if (text := text_of(part)))
    if isinstance(content, Thinking | Call):
        return content.text
    return content if isinstance(content, str) else ""


def count_characters(content: Any) -> int:
    if isinstance(content, tuple | list):
        return sum(map(count_characters, content))
    return len(text_of(content))


def read_blocks(text: str, opened: bool | None = None) -> tuple[str | Thinking, ...]:
    """Part a text's thinking from its reply. `opened` says whether it starts in its thinking, if that is known."""
    passages = find_passages(text, opened)
    blocks = tuple(Thinking(text[start:end]) if thinks else text[start:end] for start, end, thinks in passages)
    has_no_tags = blocks == (text.strip("\n"),)
    return (text,) if has_no_tags else blocks


def is_missing(value: Any) -> bool:
    """Whether a cell is empty. Table libraries spell that as NaN, NaT, NA or masked, none of which equals itself."""
    try:
        return value is None or (getattr(value, "ndim", 0) == 0 and not value == value)  # noqa: SIM201
    except TypeError:  # pandas' NA refuses to say.
        return True


def without_nulls(value: Any) -> Any:
    """A cell as plain lists and dictionaries, less the nulls with which Arrow gives every row all rows' keys."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: without_nulls(member) for key, member in value.items() if member is not None}
    if isinstance(value, list | tuple):
        return [without_nulls(member) for member in value]
    return value


def _reference_text(reference: Any) -> str | None:
    if isinstance(reference, bytes):
        reference = reference.decode()
    elif hasattr(reference, "detach") or isinstance(reference, Mapping | list):
        reference = without_nulls(reference)
    return None if is_missing(reference) else str(reference).strip() or None


def as_step(step: Any) -> Step:
    """Check one step, and copy its frames."""
    if isinstance(step, str | Turn):
        return step
    if isinstance(step, Mapping):
        if "role" in step:
            raise ValueError("a step is text or frames; VerifierReward takes chat messages")
        step = [replace(as_frame(step[camera]), camera=str(camera)) for camera in sorted(step)]
    has_several_cameras = isinstance(step, list | tuple) or getattr(step, "ndim", None) == 4
    cameras = step if has_several_cameras else [step]
    if len(cameras) == 0:
        raise ValueError("a step has no frames")
    return tuple(as_frame(camera) for camera in cameras)


def as_frame(image: Any) -> Frame:
    """Copy a PIL image, or an array or tensor of whole numbers from 0 to 255 with its channels first or last."""
    if isinstance(image, Frame):
        return image
    pixels = _as_bytes(_as_array(image))
    if pixels.ndim == 3 and pixels.shape[0] == 3:
        pixels = pixels.transpose(1, 2, 0)
    # Sides over 4 also rule out shapes in which the channel axis is ambiguous.
    has_sides = all(4 < side <= MAX_FRAME_SIDE for side in pixels.shape[:2])
    if pixels.ndim != 3 or pixels.shape[2] != 3 or not has_sides:
        raise ValueError(
            f"a frame must be RGB, (H, W, 3) or (3, H, W), with sides of 5 to {MAX_FRAME_SIDE}, not {np.shape(image)}; "
            "give a transparent picture as a PIL image"
        )
    pixels = pixels.copy(order="C")  # Environments reuse their render buffers.
    return Frame(f"{pixels.shape[0]}x{pixels.shape[1]}:{hashlib.sha256(pixels.data).hexdigest()}", pixels)


def _as_array(image: Any) -> NDArray[Any]:
    if hasattr(image, "getbands"):
        is_transparent = {"A", "a"} & set(image.getbands()) or "transparency" in image.info
        return _on_white(np.asarray(image.convert("RGBA"))) if is_transparent else np.asarray(image.convert("RGB"))
    if hasattr(image, "detach"):
        tensor = image.detach().cpu()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if not isinstance(image, np.ndarray):
        raise ValueError(f"a step must be text, an array, a tensor or a PIL image, not {type(image).__name__}")
    return image


def _as_bytes(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    if pixels.dtype.kind not in "iu":
        raise ValueError(
            f"a frame must be uint8 from 0 to 255, not {pixels.dtype}, whose range would be a guess; "
            "for floats from 0 to 1 pass (frame * 255).round() as uint8"
        )
    if pixels.dtype != np.uint8 and pixels.size and not 0 <= pixels.min() <= pixels.max() <= 255:
        raise ValueError(f"a frame's values must be from 0 to 255, not from {pixels.min()} to {pixels.max()}")
    return pixels.astype(np.uint8, copy=False)


def _on_white(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    colours, opacity = pixels[..., :3].astype(np.uint16), pixels[..., 3:].astype(np.uint16)
    return (255 - ((255 - colours) * opacity + 127) // 255).astype(np.uint8)


def _is_one_frame(value: Any) -> bool:
    return hasattr(value, "getbands") or getattr(value, "ndim", None) == 3
