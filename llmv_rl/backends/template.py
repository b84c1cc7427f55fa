"""What a chat template puts around a user's turn, with one fixed date in the place of today's.

Some templates tell the model the date, so a score would change at midnight.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import groupby, product
from typing import Any, NamedTuple

from ..trajectory import Frame
from .base import Part, Prompt

# A template is read by rendering a user's turn of these two marks, with an image between them for a vision model.
BEFORE, AFTER = "llmvBeforeMark", "llmvAfterMark"

# "May" is its own abbreviation, so a server's rendering need not show which of the two its template wants.
PINNED_DATE = datetime(2026, 5, 15)
# Ends the identity of such a model, since scores that were cached under some real date are not those of today.
PINNED_DATE_SUFFIX = " date pinned"

_WEEKDAY = r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? )?"
_DAY = r"(?:\d\d? [A-Z][a-z]{2,8},? \d{4}|[A-Z][a-z]{2,8} \d\d?,? \d{4}|\d{4}[-/]\d\d[-/]\d\d|\d\d[./]\d\d[./]\d{4})"
_DATE = re.compile(rf"\b{_WEEKDAY}{_DAY}(?:[ T]\d\d:\d\d(?::\d\d)?)?")
_WEEKDAY_FORMATS = ["", "%A, ", "%A ", "%a, ", "%a "]
_DAY_FORMATS = [
    *("%d %B %Y", "%d %b %Y", "%d %B, %Y", "%d %b, %Y", "%B %d, %Y", "%b %d, %Y", "%B %d %Y", "%b %d %Y"),
    *("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%Y"),
]
_TIME_FORMATS = ["", " %H:%M", " %H:%M:%S", "T%H:%M:%S"]
_DATE_FORMATS = ["".join(parts) for parts in product(_WEEKDAY_FORMATS, _DAY_FORMATS, _TIME_FORMATS)]
_CALLED_TODAY = re.compile(r"(?:today|current date)[^\n.]{0,16}\Z", re.IGNORECASE)
# Llama 3.1's template calls a day of 2024 today, for ever.
_FIRST_YEAR_OF_A_CLOCK = 2025


class TurnTemplate(NamedTuple):
    """What stands before the user's text, in the place of an image, and before the reply."""

    opening: str
    image_placeholder: str
    closing: str

    @classmethod
    def from_rendered(cls, rendered: str) -> "TurnTemplate":
        """Split a rendered turn of `BEFORE`, perhaps an image, and `AFTER`, which runs up to the start of the reply."""
        match = re.fullmatch(f"(.*){BEFORE}(.*){AFTER}(.*)", rendered, re.DOTALL)
        if match is None:
            raise ValueError("the model's chat template does not show the user's message")
        opening, image_placeholder, closing = match.groups()
        if closing.rfind("<think>") > closing.rfind("</think>"):
            closing = closing.rstrip("\n") + "\n\n</think>\n\n"  # Some templates always open a think block.
        return cls(opening, image_placeholder, closing)

    @classmethod
    def from_processor(cls, processor: Any) -> "TurnTemplate":
        """Read the template of a transformers tokenizer or processor, with thinking off."""
        if not getattr(processor, "chat_template", None):
            if sees_frames(processor):
                raise ValueError("a vision model's processor needs a chat template")
            return cls(processor.bos_token or "", "", "\n")
        content: str | list[dict[str, str]] = BEFORE + AFTER
        if sees_frames(processor):
            content = [{"type": "text", "text": BEFORE}, {"type": "image"}, {"type": "text", "text": AFTER}]
        options: dict[str, object] = {"tokenize": False, "add_generation_prompt": True}
        if "enable_thinking" in str(processor.chat_template):
            options["enable_thinking"] = False
        if asks_for_the_date(processor):
            options["chat_template"] = _with_pinned_clock(processor.chat_template)
        return cls.from_rendered(processor.apply_chat_template([{"role": "user", "content": content}], **options))


def sees_frames(processor: object) -> bool:
    return hasattr(processor, "image_processor")


def merge_text(parts: Sequence[Part], escape: Callable[[str], str]) -> list[str | Frame]:
    """Join neighbouring text parts and escape them. The first and the last piece are text, if only an empty one."""
    pieces: list[str | Frame] = [""]
    for is_frame, run in groupby(parts, key=lambda part: isinstance(part, Frame)):
        neighbours = Prompt(tuple(run), "")
        if is_frame:
            pieces += [*neighbours.frames, ""]
        else:
            pieces[-1] = escape(neighbours.text)
    return pieces


def asks_for_the_date(processor: object) -> bool:
    return "strftime_now" in str(getattr(processor, "chat_template", ""))


def _with_pinned_clock(template: str | dict[str, str]) -> str:
    """Put a macro in the clock's place, since transformers passes no function of ours to a template."""
    codes = [f"%{code}" for code in (*"aAbBcdDeFHIjmMpSTwxXyYzZ", "-d", "-m")]
    filters = "".join(f" | replace({code!r}, {PINNED_DATE.strftime(code)!r})" for code in codes)
    macro = "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}{{ '' }}"
    return macro + (template["default"] if isinstance(template, dict) else template)


class _WrittenDate(NamedTuple):
    start: int
    end: int
    value: datetime
    format: str


def pin_dates(rendered: str) -> str:
    """Rewrite a server's rendering as it would be on the pinned date. Only the template's own text may be passed."""
    dates = _find_dates(rendered)
    today = _today_among(dates, rendered)
    if today is None:
        return rendered
    for date in reversed(dates):
        offset = date.value.date() - today.date()
        if abs(offset) <= timedelta(days=1):  # Some templates name yesterday too.
            pinned = (PINNED_DATE + offset).strftime(date.format)
            rendered = rendered[: date.start] + pinned + rendered[date.end :]
    return rendered


def _find_dates(text: str) -> list[_WrittenDate]:
    """Find each date in `text`. One that reads in several ways, as 03/04/2027 does, is taken as the nearest to now."""
    now = datetime.now()
    dates = []
    for match in _DATE.finditer(text):
        readings = []
        for date_format in _DATE_FORMATS:
            with suppress(ValueError):
                readings.append(_WrittenDate(*match.span(), datetime.strptime(match[0], date_format), date_format))
        if readings:
            dates.append(min(readings, key=lambda reading: abs(reading.value - now)))
    return dates


def _today_among(dates: Sequence[_WrittenDate], text: str) -> datetime | None:
    for date in dates:
        if date.value.year >= _FIRST_YEAR_OF_A_CLOCK and _CALLED_TODAY.search(text, 0, date.start):
            return date.value
    for date in dates:
        if abs(date.value.date() - datetime.now().date()).days <= 1:  # The server may be in another time zone.
            return date.value
    return None
