"""What the verifier is asked to judge: built-in criteria, Markdown files, dictionaries and rubrics."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from markdown_it import MarkdownIt
from numpy.typing import NDArray

from .errors import VerifierWarning
from .rubric_formats import list_entries, read_entry
from .weights import has_weight_mark, looks_weighted, names_a_fault, split_weight

BUILT_IN = {path.stem: path for path in sorted((Path(__file__).parent / "data" / "criteria").glob("*.md"))}
MAX_FILE_BYTES = 1_000_000
MAX_RUBRIC_SIZE = 128
MAX_CRITERION_CHARACTERS = 10_000
MAX_WEIGHT = 1e6
STATEMENT_OPENING = "Is this true of the attempt? "

_ID_MARK = re.compile(r"\{#([^{}]+)\}(?=[\s*_:]*(?:\{[^{}]*\}[\s*_:]*)?$)")
_WEIGHT_BESIDE_AN_ID = re.compile(r"\b(?:weight|points)\s*[=:]\s*[^\s#]*", re.IGNORECASE)
_COMMENT = re.compile(r"<!--.*?-->", re.DOTALL)
# People leave out the space after a heading's marks, or type a no-break space there.
_CRAMPED_HEADING = re.compile(r"^( {0,3}#{1,3})(?:\xa0|(?=[A-Z])|(?<=###)(?=\w))")
_NEARLY_A_HEADING = re.compile(r"\s*\\?(?:#{3,}|##(?=\w))\s*\w")
_ASIDES = ("notes", "remarks", "comments", "references", "sources", "changelog", "history", "license", "todo")


@dataclass(frozen=True)
class Criterion:
    """One question to the judge. A negative `weight` counts against an attempt that meets it.

    Where the criterion brings an ordered scale of its own, `grades` describes each grade, worst first.
    """

    id: str
    name: str
    description: str
    weight: float = 1.0
    grades: tuple[str, ...] = ()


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
    """Read criteria from a built-in name, the path of a Markdown file, `{name: description}`, or a rubric.

    A rubric is a list of texts, or of objects such as `{"criterion": text, "points": weight}`. The layouts of
    HealthBench, Rubrics as Rewards, PRBench and Prometheus are read as they are published.

    >>> [each.weight for each in load_criteria(["Is polite", "Names a dose {weight=-5}"]).items]
    [1.0, -5.0]
    """
    if isinstance(source, Criteria):
        return source
    if isinstance(source, Mapping):
        entries = list_entries(source)
        return _read_named(source) if entries is None else _read_rubric(entries)
    if isinstance(source, list | tuple):
        return _read_rubric(source)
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


def _read_rubric(members: Sequence[Any]) -> Criteria:
    _check_size(members)
    items = []
    for number, member in enumerate(members, 1):
        _check_length(number, member)
        try:
            text, weight, grades = read_entry(member)
        except ValueError as error:
            raise ValueError(f"criterion {number} of the rubric: {error}") from None
        if not text:
            raise ValueError(f"criterion {number} of the rubric has nothing but a weight")
        question = text if grades else _as_question(text)
        items.append(Criterion(str(number), text, question, 1.0 if weight is None else weight, grades))
    return Criteria(tuple(items))


def _as_question(text: str) -> str:
    if text.endswith("?"):
        return text
    full_stop = "." if text[-1].isalnum() else ""
    return f"{STATEMENT_OPENING}{text}{full_stop}"


def _read_named(descriptions: Mapping[Any, Any]) -> Criteria:
    _check_size(descriptions)
    items = []
    for number, (title, description) in enumerate(descriptions.items(), 1):
        if not isinstance(title, str) or not isinstance(description, str):
            raise ValueError(
                f"criteria must be {{name: description}}, both as text, not {{{title!r:.40}: {description!r:.40}}}; "
                'give a weight as in [{"criterion": "...", "points": -5}]'
            )
        _check_length(number, [title, description])
        if description.strip() and not any(character.isalpha() for character in description):
            raise ValueError(
                f"criterion {title!r:.60} has {description!r:.20} where its question should be; "
                'give a weight as in [{"criterion": "...", "points": -5}]'
            )
        criterion, is_weighted = _read_title(title, description)
        _check_description(description, is_weighted, f"the description of criterion {criterion.name!r:.60}")
        items.append(criterion)
    return Criteria(_with_distinct_ids(items))


def _check_size(members: Sequence[Any] | Mapping[Any, Any]) -> None:
    if not 0 < len(members) <= MAX_RUBRIC_SIZE:
        raise ValueError(f"a rubric needs 1 to {MAX_RUBRIC_SIZE} criteria, not {len(members):,}")


def _check_length(number: int, member: Any) -> None:
    texts = member.values() if isinstance(member, Mapping) else member if isinstance(member, list) else [member]
    if any(isinstance(text, str) and len(text) > MAX_CRITERION_CHARACTERS for text in texts):
        raise ValueError(f"criterion {number} of the rubric is over {MAX_CRITERION_CHARACTERS:,} characters")


def _read_title(title: str, description: str) -> tuple[Criterion, bool]:
    """Return the criterion that `Name {#id weight=2}` stands for, and whether the title states its weight."""
    identifier = None
    if mark := _ID_MARK.search(title):
        weights = "".join(f" {{{weight.rstrip(',')}}}" for weight in _WEIGHT_BESIDE_AN_ID.findall(mark[1]))
        identifier = _WEIGHT_BESIDE_AN_ID.sub("", mark[1]).strip(" ,")
        title = title[: mark.start()].rstrip() + weights + title[mark.end() :]
    name, weight = split_weight(title.strip())
    has_stray_marks = _ID_MARK.search(name) or re.search(r"=\s*\W?\d|\s\W?\d+$", identifier or "")
    if has_stray_marks or (weight is None and looks_weighted(name, is_title=True)):
        raise ValueError(
            f"criterion {name!r:.60} seems to state a weight; write it as in 'Name {{weight=-5}}' or "
            "'Name {#id weight=-5}', or add {weight=1} if it has none"
        )
    criterion = Criterion(identifier or _id_of(name), name, description.strip(), 1.0 if weight is None else weight)
    return criterion, weight is not None


def _check_description(text: str, is_weighted: bool, place: str) -> None:
    if has_weight_mark(text) or (not is_weighted and looks_weighted(text, is_title=False)):
        raise ValueError(
            f"{place} seems to state a weight, which is read only after a criterion's name. Start each criterion as "
            "in '### Name {weight=-5}', or add {weight=1} to the name if this is no weight"
        )


def _id_of(name: str) -> str:
    return re.sub(r"\W+", "_", name.lower()).strip("_")


def _with_distinct_ids(items: Sequence[Criterion]) -> tuple[Criterion, ...]:
    """Names that differ only in their signs, such as C++ and C#, keep the signs in their ids."""
    ids = Counter(item.id for item in items)
    return tuple(
        replace(item, id=item.name.lower()) if ids[item.id] > 1 and item.id == _id_of(item.name) else item
        for item in items
    )


class _Line(NamedTuple):
    """A line of a criteria file. `level` and `title` are a heading's; other lines have the level 0."""

    number: int
    text: str
    is_code: bool = False
    level: int = 0
    title: str = ""

    @property
    def place(self) -> str:
        return f"line {self.number} ({self.text.strip()!r:.60})"


@dataclass
class _Outline:
    """The lines of a criteria file, by where they belong. Each criterion has its section's heading and its own."""

    note: list[_Line] = field(default_factory=list)
    criteria: list[tuple[_Line, _Line, list[_Line]]] = field(default_factory=list)
    asides: list[_Line] = field(default_factory=list)
    strays: list[_Line] = field(default_factory=list)


def parse_criteria(markdown: str) -> Criteria:
    """Read an optional `## Ground Truth Note`, then `## Criteria` with one `### Name {#id weight=2}` each.

    A line that belongs to neither is named: in a warning if it is an introduction or an aside, and otherwise in an
    error, since a slip in a heading would lose a criterion.
    """
    outline = _outline(_read_lines(markdown))
    if outline.strays and outline.criteria:
        places = ", ".join(line.place for line in outline.strays[:3])
        more = f" and {len(outline.strays) - 3:,} more" if len(outline.strays) > 3 else ""
        raise ValueError(
            f"{places}{more} would not reach the verifier. Start each criterion with '### Name' under "
            "'## Criteria', and put advice under '## Ground Truth Note', code between ``` lines, remarks in <!-- -->"
        )
    if not outline.criteria:
        raise ValueError("no criteria found; a file needs '## Criteria' followed by one '### Name' for each")
    items = [_read_criterion(*parts) for parts in outline.criteria]
    criteria = Criteria(_with_distinct_ids(items), _joined(outline.note).strip())
    for line in outline.note:
        _check_description(line.text, is_weighted=True, place=line.place)
    for line in outline.asides:
        _check_description(line.text, is_weighted=False, place=line.place)
    if outline.asides:
        _warn(f"the text from {outline.asides[0].place} is in no criterion and no note, so the verifier never sees it")
    return criteria


def _read_criterion(section: _Line, heading: _Line, body: list[_Line]) -> Criterion:
    try:
        criterion, is_weighted = _read_title(heading.title, _joined(body))
    except ValueError as error:
        raise ValueError(f"line {heading.number}: {error}") from None
    _check_description(section.title, is_weighted, section.place)
    if not is_weighted and names_a_fault(section.title):
        raise ValueError(f"{heading.place} stands under {section.place}, but has no weight such as {{weight=-5}}")
    for line in body:
        if line.is_code:
            continue
        _check_description(line.text, is_weighted, line.place)
        if _NEARLY_A_HEADING.match(line.text):
            _warn(f"{line.place} is read as part of the criterion above it; a criterion starts with '### Name'")
    return criterion


def _outline(lines: Sequence[_Line]) -> _Outline:
    outline = _Outline()
    section = "introduction"
    section_heading = _Line(0, "")
    body: list[_Line] | None = None
    for line in lines:
        if line.level in (1, 2):
            is_title = section == "introduction" and line.level == 1
            section = _section_kind(line.title, is_title, after_criteria=bool(outline.criteria))
            section_heading = line
            body = outline.note if "note" in section else None
            if section == "unknown":
                outline.strays.append(line)
        elif line.level == 3 and "criteria" in section:
            body = []
            outline.criteria.append((section_heading, line, body))
        elif body is not None:
            body.append(line)
        elif any(character.isalnum() for character in line.text):
            if section == "aside" or (section.endswith("introduction") and line.level != 3):
                outline.asides.append(line)
            else:
                outline.strays.append(line)
    return outline


def _section_kind(title: str, is_title: bool, after_criteria: bool) -> str:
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


def _read_lines(markdown: str) -> list[_Line]:
    """Return the lines without their comments, marked as code or as headings."""
    lines = _without_comments(markdown)
    source = "".join(_CRAMPED_HEADING.sub(r"\1 ", line.text) + "\n" for line in lines)
    tokens = MarkdownIt("zero").enable(["code", "fence", "heading", "list"]).parse(source)
    for index, token in enumerate(tokens):
        start, end = token.map or (0, 0)
        if token.type == "heading_open" and lines[start].text.lstrip().startswith("#"):
            lines[start] = lines[start]._replace(level=len(token.markup), title=tokens[index + 1].content)
        if token.type == "fence":
            if token.level == 0 and token.content.count("\n") == end - start - 1:
                raise ValueError(f"the code fence at line {lines[start].number} is never closed")
            lines[start:end] = [line._replace(is_code=True) for line in lines[start:end]]
    return lines


def _without_comments(markdown: str) -> list[_Line]:
    """Return the lines that are left, with their numbers in the file. A comment in a code fence is code, and stays."""
    texts = markdown.splitlines()
    tokens = MarkdownIt("zero", {"html": True}).enable(["fence", "html_block"]).parse("\n".join(texts))
    fenced = {number for token in tokens if token.type == "fence" for number in range(*token.map or (0, 0))}
    prose = "\n".join(" " * len(text) if number in fenced else text for number, text in enumerate(texts))
    if prose.rfind("<!--") > prose.rfind("-->"):
        raise ValueError("a comment opened with '<!--' is never closed")

    whole = "\n".join(texts)
    comments = [comment.span() for comment in _COMMENT.finditer(prose)]
    numbers, kept, position = [1], [], 0
    line_number = 1
    for start, end in [*comments, (len(whole), len(whole))]:
        kept.append(whole[position:start])
        breaks = kept[-1].count("\n")
        numbers += range(line_number + 1, line_number + breaks + 1)
        line_number += breaks + whole.count("\n", start, end)
        position = end
    return [_Line(number, text.rstrip()) for number, text in zip(numbers, "".join(kept).split("\n"), strict=True)]


def _joined(lines: Sequence[_Line]) -> str:
    return "\n".join(line.text for line in lines)


def _warn(message: str) -> None:
    warnings.warn(f"in the criteria, {message}", VerifierWarning, stacklevel=4)
