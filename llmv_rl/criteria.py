"""What the verifier is asked to judge: built-in criteria, Markdown files and dictionaries."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

BUILT_IN = {path.stem: path for path in sorted((Path(__file__).parent / "data" / "criteria").glob("*.md"))}
MAX_FILE_BYTES = 1_000_000

_HEADING = re.compile(r" {0,3}(#{1,3})(?:\s+|(?=[A-Z]))(.*)")
_EXPLICIT_ID = re.compile(r"\{#([^{}]+)\}$")


@dataclass(frozen=True)
class Criterion:
    id: str
    name: str
    description: str


@dataclass(frozen=True)
class Criteria:
    """The criteria, each scored by itself, and a note that every prompt carries."""

    items: tuple[Criterion, ...]
    note: str = ""

    def __post_init__(self) -> None:
        if not self.items:
            raise ValueError("no criteria found; a file needs '## Criteria' followed by one '### Name' for each")
        ids = [item.id for item in self.items]
        for item in self.items:
            if not item.description:
                raise ValueError(f"criterion {item.name!r} has no description")
            if ids.count(item.id) > 1:
                raise ValueError(f"criterion {item.id!r} appears twice")


CriteriaSource = str | os.PathLike[str] | Mapping[str, str] | Criteria


def load_criteria(source: CriteriaSource) -> Criteria:
    """Take a built-in name, the path of a Markdown file, or `{name: description}`."""
    if isinstance(source, Criteria):
        return source
    if isinstance(source, Mapping) and all(isinstance(text, str) for pair in source.items() for text in pair):
        return Criteria(tuple(_criterion(name, description) for name, description in source.items()))
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"criteria must be a name, a Markdown file or {{name: description}}, not {source!r}")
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
    """Read an optional `## Ground Truth Note`, then `## Criteria` with one `### Name {#optional_id}` each."""
    note: list[str] = []
    bodies: list[tuple[str, list[str]]] = []
    section, body, fenced = "", [], False
    for line in _without_comments(markdown).splitlines():
        fenced ^= line.lstrip().startswith(("```", "~~~"))
        heading = None if fenced else _HEADING.fullmatch(line.rstrip())
        if heading and len(heading[1]) < 3:
            section = re.sub(r"[\W_]+", " ", heading[2].lower())
            body = note if "ground truth" in section else []
        elif heading and "criteri" in section:
            body = []
            bodies.append((heading[2], body))
        else:
            body.append(line.rstrip())
    if fenced:
        raise ValueError("a code fence is never closed")
    return Criteria(tuple(_criterion(title, "\n".join(lines)) for title, lines in bodies), "\n".join(note).strip())


def _without_comments(markdown: str) -> str:
    kept, *commented = markdown.split("<!--")
    if commented and "-->" not in commented[-1]:
        raise ValueError("a comment opened with '<!--' is never closed")
    return kept + "".join(piece.partition("-->")[2] for piece in commented)


def _criterion(title: str, description: str) -> Criterion:
    explicit = _EXPLICIT_ID.search(title.strip())
    name = _EXPLICIT_ID.sub("", title.strip()).strip()
    identifier = explicit[1].strip() if explicit else re.sub(r"\W+", "_", name.lower()).strip("_")
    return Criterion(identifier, name, description.strip())
