"""What the verifier is asked to judge: built-in criteria, Markdown files, dictionaries and rubrics."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import VerifierWarning
from .stored_repr import stored_repr

BUILT_IN = {path.stem: path for path in sorted((Path(__file__).parent / "data" / "criteria").glob("*.md"))}
MAX_FILE_BYTES = 1_000_000
MAX_RUBRIC_SIZE, MAX_CRITERION_CHARACTERS, MAX_WEIGHT = 128, 10_000, 1e6

_HEADING = re.compile(r" {0,3}(#{1,3})(?:\s+|(?=[A-Z])|(?<=###)(?=\w))(.*)")
_NEARLY_A_HEADING = re.compile(r"\s*\\?(?:#{3,}|##(?=\w))\s*\w")
_FENCE = re.compile(r"\s*(?:~~~|`{3,}+(?!.*```))")
_ASIDES = ("notes", "remarks", "comments", "references", "sources", "changelog", "history", "license", "todo")
_MARKS = re.compile(r"\{(#[^{}]+|\s*(?:weight|points)\s*(?:=[^{}]*|:\s*\W?[\d.]+\s*))\}$", re.IGNORECASE)
_WEIGHT = re.compile(r"\b(?:weight|points)\s*[=:]\s*([^\s#]*)", re.IGNORECASE)
_NUMBER, _LABEL = re.compile(r"\s*\W?\d+(\.\d*)?\s*"), re.compile(r"(\w+_)?(id|index|name|title)")
_TEXT_KEYS = ("criterion", "description", "text")


@dataclass(frozen=True, repr=False)
class Criterion:
    """A negative `weight` counts against an attempt that meets the criterion."""

    id: str
    name: str
    description: str
    weight: float = 1.0

    def __repr__(self) -> str:
        return stored_repr(self, first=3)


@dataclass(frozen=True)
class Criteria:
    """The criteria, each scored by itself, and a note that every prompt carries."""

    items: tuple[Criterion, ...]
    note: str = ""

    def __post_init__(self) -> None:
        ids = Counter(item.id for item in self.items)
        for item in self.items:
            if not item.description:
                raise ValueError(f"criterion {item.name!r} has no description")
            if ids[item.id] > 1:
                raise ValueError(f"criterion {item.id!r} appears twice")
            if not abs(item.weight) <= MAX_WEIGHT:
                raise ValueError(f"criterion {item.name!r:.60} needs a weight within {MAX_WEIGHT:g} of 0")
        if self.items and not self.weights.any():
            raise ValueError("every criterion has a weight of 0")

    @property
    def weights(self) -> NDArray[np.float64]:
        return np.array([item.weight for item in self.items], dtype=float)

    @property
    def labels(self) -> list[str]:
        """The names, made distinct."""
        names = Counter(item.name for item in self.items)
        return [item.name if names[item.name] == 1 else f"{item.name} ({item.id})" for item in self.items]

    def combined(self, met: NDArray[np.float64]) -> float:
        """`(sum of weight * met - sum of negative weights) / sum of |weight|`, which lies in [0, 1]."""
        weights = self.weights
        return float(np.average(np.where(weights < 0, 1 - met, met), weights=np.abs(weights)))


# What a row has whose rubric cell is empty. Only criteria that the user gave the verifier may take its place.
EMPTY_RUBRIC = Criteria(())

CriteriaSource = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Any] | Criteria


def load_criteria(source: CriteriaSource) -> Criteria:
    """Take a built-in name, the path of a Markdown file, `{name: description}`, or a rubric.

    A rubric is a list of texts, or of `{"criterion": text, "points": weight}` as in HealthBench.
    """
    if isinstance(source, Criteria):
        return source
    if (
        isinstance(source, Mapping)
        and source
        and all(isinstance(text, str) for pair in source.items() for text in pair)
    ):
        return Criteria(tuple(_criterion(name, description) for name, description in source.items()))
    if isinstance(source, list | tuple):
        if not 0 < len(source) <= MAX_RUBRIC_SIZE:
            raise ValueError(f"a rubric needs 1 to {MAX_RUBRIC_SIZE} criteria, not {len(source):,}")
        return Criteria(tuple(_entry(number, each) for number, each in enumerate(source, 1)))
    if not isinstance(source, str | os.PathLike):
        raise ValueError(
            f"criteria must be a name, a Markdown file, a list or {{name: description}}, not {source!r:.80}"
        )
    path = BUILT_IN[source] if source in BUILT_IN else Path(source).expanduser()
    if not path.is_file():
        raise ValueError(f"criteria {str(source)!r} is neither a file nor one of {', '.join(BUILT_IN)}")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"criteria file {path} is over the limit of {MAX_FILE_BYTES:,} bytes")
    try:
        return parse_criteria(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"criteria file {path}: {error}") from None


def parse_criteria(markdown: str) -> Criteria:
    """Read an optional `## Ground Truth Note`, then `## Criteria` with one `### Name {#id weight=2}` each.

    A line that belongs to neither is named: in a warning if it is an introduction or an aside, and otherwise in an
    error, since a slip in a heading would lose a criterion.
    """
    note: list[str] = []
    bodies: list[tuple[str, list[str]]] = []
    left_out: list[str] = []
    stray: list[str] = []
    section = "introduction"
    body: list[str] | None = None
    for number, line, fenced in _lines(markdown):
        place = f"line {number} ({line.strip()!r:.60})"
        heading = None if fenced else _HEADING.fullmatch(line)
        if heading and len(heading[1]) < 3:
            is_title = section == "introduction" and len(heading[1]) == 1
            section = _section(heading[2], is_title, after_criteria=bool(bodies))
            body = note if "note" in section else None
            stray += [place] if section == "unknown" else []
        elif heading and "criteria" in section:
            body = []
            bodies.append((heading[2], body))
        elif body is not None:
            body.append(line)
            if body is not note and not fenced and _NEARLY_A_HEADING.match(line):
                _warn(f"{place} is read as part of the criterion above it; a criterion starts with '### Name'")
        elif any(character.isalnum() for character in line):
            is_harmless = section == "aside" or (section.endswith("introduction") and not heading)
            (left_out if is_harmless else stray).append(place)
    if stray and bodies:
        more = f" and {len(stray) - 3:,} more" if len(stray) > 3 else ""
        raise ValueError(
            f"{', '.join(stray[:3])}{more} would not reach the verifier. Start each criterion with '### Name' under "
            "'## Criteria', and put advice under '## Ground Truth Note', code between ``` lines, remarks in <!-- -->"
        )
    if not bodies:
        raise ValueError("no criteria found; a file needs '## Criteria' followed by one '### Name' for each")
    criteria = Criteria(tuple(_criterion(title, "\n".join(lines)) for title, lines in bodies), "\n".join(note).strip())
    if left_out:
        _warn(f"the text from {left_out[0]} is in no criterion and no note, so the verifier never sees it")
    return criteria


def _section(title: str, is_title: bool, after_criteria: bool) -> str:
    words = re.sub(r"[\W_]+", " ", title.lower()).strip()
    if "ground truth" in words:
        if "criteri" in words:
            return "note and criteria"
        # Among the criteria, "## Matches the ground truth" is one of them with a slip.
        return "unknown" if after_criteria and not re.fullmatch(r"ground truth( notes?)?", words) else "note"
    if "criteri" in words:
        return "criteria after an introduction" if is_title else "criteria"
    if is_title:
        return "introduction"
    return "aside" if after_criteria and words in _ASIDES else "unknown"


def _lines(markdown: str) -> Iterator[tuple[int, str, bool]]:
    """Each line without comments, with its number in the file and whether it is inside a code fence."""
    kept, *commented = markdown.split("<!--")
    if commented and "-->" not in commented[-1]:
        raise ValueError("a comment opened with '<!--' is never closed")
    pieces, lost, breaks = [kept], Counter[int](), kept.count("\n")
    for comment, _, rest in (piece.partition("-->") for piece in commented):
        lost[breaks] += comment.count("\n")
        breaks += rest.count("\n")
        pieces.append(rest)
    number, fenced = 0, False
    for index, line in enumerate("".join(pieces).splitlines()):
        number += 1 + lost[index - 1]
        fenced ^= bool(_FENCE.match(line))
        yield number, line.rstrip(), fenced
    if fenced:
        raise ValueError("a code fence is never closed")


def _warn(message: str) -> None:
    warnings.warn(f"in the criteria, {message}", VerifierWarning, stacklevel=4)


def _criterion(title: str, description: str) -> Criterion:
    name, identifier, weight = title.strip(), None, None
    while marks := _MARKS.search(name):
        name, rest = name[: marks.start()].strip(), marks[1]
        if weighted := _WEIGHT.search(rest):
            if weight is not None:
                raise ValueError(f"criterion {name!r:.60} has two weights")
            weight, rest = _weight(name, weighted[1]), _WEIGHT.sub("", rest, count=1)
        if (rest := rest.strip(" ,")) and (identifier or rest[0] != "#" or re.search(r"=\s*\W?\d", rest)):
            raise ValueError(f"criterion {name!r:.60} has {marks[0]:.40}; write {{#id}}, {{weight=2}} or both")
        identifier = rest[1:].strip() or identifier
    identifier = re.sub(r"\W+", "_", name.lower()).strip("_") if identifier is None else identifier
    return Criterion(identifier, name, description.strip(), 1.0 if weight is None else weight)


def _entry(number: int, entry: Any) -> Criterion:
    """One member of a rubric. A statement becomes a question."""
    given = {str(key).strip().lower(): each for key, each in entry.items()} if isinstance(entry, Mapping) else {}
    text = next((given[key] for key in _TEXT_KEYS if given.get(key) is not None), entry)
    if not isinstance(text, str) or not (text := text.strip()):
        raise ValueError(
            f"criterion {number} of the rubric must be a text or have one as 'criterion', not {entry!r:.60}"
        )
    if len(text) > MAX_CRITERION_CHARACTERS:
        raise ValueError(f"criterion {number} of the rubric is over {MAX_CRITERION_CHARACTERS:,} characters")
    weights = {_weight(text, given[key]) for key in ("points", "weight") if given.get(key) is not None}
    numbers = [key for key, each in given.items() if _NUMBER.fullmatch(str(each)) and not _LABEL.fullmatch(key)]
    if len(weights) > 1 or (numbers and not weights):  # A fault that was taken for a virtue would be paid for.
        raise ValueError(
            f"criterion {number} of the rubric needs one weight, as 'points', but has {', '.join(numbers)}"
        )
    question = text if text.endswith("?") else f"Is this true of the attempt? {text}{'.' * text[-1].isalnum()}"
    return Criterion(str(number), text, question, *weights)


def _weight(name: str, given: Any) -> float:
    try:
        return float(str(given).strip("\"'").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise ValueError(f"the weight of criterion {name!r:.60} must be a number, not {given!r:.40}") from None
