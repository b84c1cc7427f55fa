"""Reads an answer as people type it: its value as the LaTeX that math-verify reads rightly, its unit and its letter.

math-verify's own removal of units drops any words after a number, and the variable of `2t`, so it is not used.
"""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal

# Spellings.
_SIGNS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{MIDDLE DOT}": r"\cdot ",
        "\N{DOT OPERATOR}": r"\cdot ",
        "\N{DIVISION SIGN}": r"\div ",
        "\N{PLUS-MINUS SIGN}": r"\pm ",
        "\N{GREEK SMALL LETTER PI}": r"\pi ",
        "\N{INFINITY}": r"\infty ",
        "\N{LESS-THAN OR EQUAL TO}": r"\le ",
        "\N{GREATER-THAN OR EQUAL TO}": r"\ge ",
        "\N{NOT EQUAL TO}": r"\ne ",
        "\N{ALMOST EQUAL TO}": r"\approx ",
        "\N{ELEMENT OF}": r"\in ",
        "\N{UNION}": r"\cup ",
        "\N{DEGREE SIGN}": r"^\circ ",
        "\N{SQUARE ROOT}": r"\sqrt",
    }
)
_SUPERSCRIPTS = re.compile("[\u2070\u00b9\u00b2\u00b3\u2074-\u207b]+")
_VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_BRACED = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}"
_DECIMAL = r"(?:\d++(?:\.\d*+)?|\.\d++)"
_STARTS_A_TERM = r"(?<![\w.^/})\]])(?<![\^/] )"
_E_NOTATION = re.compile(rf"{_STARTS_A_TERM}({_DECIMAL})[eE]([-+]?\d{{1,3}})(?![\w.^])")
_POWER_OF_TEN = re.compile(
    rf"{_STARTS_A_TERM}(?<!\\div )({_DECIMAL}) ?(?:\\times|\\cdot|[*x]) ?10\^"
    r"(\{ ?[-+]?\d{1,3} ?\}|\([-+]?\d{1,3}\)|[-+]?\d{1,3})(?![\d.^!])"
)

# In order: each rule may rely on those above it.
_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Delimiters, currency signs and emphasis.
    (r"\\\\(?=[a-zA-Z]{2})(?!.*\\end)", r"\\"),
    (r"\\?[$\u20ac\u00a3\u00a5\u20b9`]|(?<!\\)\\[()\[\]]|\\(?:displaystyle|textstyle|euro|pounds|textdollar)\b", ""),
    (r"\\(?:text)?color\{\w+\}|\\(?:bf|rm|it|left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?", ""),
    (r"\\(?:text(?:bf|it|rm|normal|sf|tt)|mbox)\s*(?=\{)", r"\\text"),
    (rf"\\(?:mathbf|boldsymbol|bm|underline|mathit){_BRACED}", r"\1"),
    (r"\\mathrm\{([deiT])\}", r"\1"),
    (r"\\mathrm\s*(?=\{)", r"\\text"),
    (r"\\([lg])eq(?:slant|q)\b", r"\\\1e"),
    # Spacing, and separators of thousands.
    (r"(?<=\d)(?:,\\! *|\{,\})(?=\d{3}(?!\d))", ""),
    (r"\\!", ""),
    (r"(?:(?<!\\)\\[,;: ]|\\q?quad\b|\\thinspace\b|~(?!=)|\s)+", " "),
    (r"^ | $", ""),
    (r"^(\*{1,3}|_{2})(.+?)\1(?=$|[ .\\])", r"\2"),
    (r"(?<!\.)[ .,;\u3002]+$", ""),
    # Words that are only maths, or that join the members of a list.
    (r"\\text\{((?:[-+\d.,/%\\ ]|\b(?:or|and)\b)*+)\}", r" \1 "),
    (r"^\\text\{([-+]?\.?\d[^{}]*+)\}$", r"\1"),
    (r"^ ?(?:\\text\{ ?)?(?i:(?:the )?(?:final )?answer(?: is)?:?|about|approximately|approx\.) ?\}? ?(?=[-\d\\])", ""),
    (r"^ ?\\approx", ""),
    (r" +", " "),
    (r"^ | $", ""),
    (r"(?<![\w.^])(?<!frac )[1-9]\d{0,2}(?: \d{3})+(?!\d)", lambda number: number[0].replace(" ", "")),
    (
        r"(?:^|(?<==)|(?<== ))-?[1-9]\d{0,2}(?:,\d{3})+(?=\.\d| ?\\text| ?\\?%| \(?[a-z]{3})",
        lambda n: n[0].replace(",", ""),
    ),
    (r"^-?[1-9]\d{0,2}(?:\.\d{3}){2,}$", lambda number: number[0].replace(".", "")),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"(?<![\w.^])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    # math-verify adds two whole numbers that stand side by side, as it would the parts of a mixed fraction.
    (r"(?<![\w.^])(\d+)(?= ?\(\d+\))", r"\1\\cdot"),
    (r"\\sqrt(\d{2,})", r"\\sqrt{\1}"),
    (r"(?<![\w.^])(\d+)\.(\d*)\\(?:overline|bar)\{(\d+)\}", lambda decimal: _repeating(*decimal.groups())),
    # Python's notation, and ordinals.
    (r"\b(?:np|math)\.(?=[a-z])|(?<=\d)\.(?=/)|(?<=\d)(?:st|nd|rd|th|\^\{?\\text\{(?:st|nd|rd|th)\}\}?)$", ""),
    (r"(?<=[\w)]) ?\*\* ?(-?\d+)", r"^{\1}"),
    (r"(?<![\\a-zA-Z{])(pi|(?:arc)?(?:sin|cos|tan)|ln|log|exp)\b(?! [a-z]{3}|[^{}]*+\})", r"\\\1"),
    (r"\\varnothing\b", r"\\emptyset"),
    # Sets of numbers.
    (r"^\\\{ ?[a-z] ?(?:\\in ?\\mathbb\{R\} ?)?(?:\||\\mid|:) ?((?=.*(?:[<>]|\\[lgn]e))(?!.*\\in\b).*)\\\}$", r"\1"),
    (r"^(?:[a-zA-Z]|\\[a-z]+) ?\\in(?![a-z]) ?", ""),
]
_RESPELLINGS = [(re.compile(pattern), replacement) for pattern, replacement in _RULES]

# Units, words and the letters of a multiple choice.
_SYNONYMS = (
    "mm millimeter millimetre|cm centimeter centimetre|m meter metre|km kilometer kilometre|in inch inches|"
    "ft foot feet|yd yard|mi mile|mg milligram|g gram|kg kilogram|oz ounce|lb pound|ml milliliter millilitre|"
    "l liter litre|gal gallon|s sec second|min minute|h hr hour|day|week|month|yr year|cent|usd dollar|"
    "deg degree|rad radian|mph|kph kmh|am|pm"
)
_MEASURES = {name: names.split()[0] for names in _SYNONYMS.split("|") for name in names.split()}
_COUNTS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
_FACTORS = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_FACTOR = re.compile(rf"(?<=[\d}}]) ?(?:\\text\{{ ?|\b|(?<=\d))({'|'.join(_FACTORS)})s?\b(?: of\b)?([^{{}}]*)\}}?$")
# Words after a value that change it, hedge it or take it back.
_NO_UNIT = re.compile(
    r"(?<![\^a-z])(?<!\^\{)(?<!\^\{-)(?<!\^-)(?<!per )(?<!\d)\d"  # A number, unless it is a unit's power.
    r"|[?\u4e07\u4ebf\u6216]|^\W*(?-i:squared|cubed|[iek])\W*$|\b(?:"
    + "|".join([*_COUNTS, *_FACTORS])
    + r"|tens|lakhs?|crores?|(?:thir|four|fif|six|seven|eigh|nine)teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
    r"|half|halves|thirds|(?:four|fif|six|eigh|ten|hundred|thousand)ths"
    r"|or|nor|not|no|never|maybe|perhaps|possibly|probably|either|unless|if|but|otherwise|than|least|most|wrong"
    r"|incorrect|false|isn|plus|minus|negative|divided|factorial|root|power|pi|sqrt|sin|cos|tan|log|ln|mod)\b",
    re.IGNORECASE,
)
_TEXT = r"\\text\{(?:[^{}]|\{[^{}]*+\})*+\}"
_POWER = r"(?: ?\^(?:-?\d|\{-?\d\}))?"
_ENDS_A_VALUE = r"(?= ?(?:$|[,;)\]]|or\b|and\b))"
_WORDS = r"[^\W\d_]{2,}+(?:\.? ?[ /-] ?[^\W\d_]++|\.[a-z])*+\.?"
_UNIT = re.compile(
    rf"(?:(?<=[\d}})%])|(?<=\\pi)|(?<=\\circ))(?P<unit>"
    rf"(?: ?(?:/|\\cdot|\\mu)? ?{_TEXT}{_POWER})++"
    rf"| \((?:{_WORDS}|[mgshlL](?:/[a-z]+)?){_POWER}[23]?\)"
    rf"| (?!(?:or|and)\b)(?:(?=[a-zA-Z]{{3}}|sq|cu|[^\x00-\x7f]){_WORDS}|[ap]\.m\.?){_POWER}"
    rf"| ?(?i:(?:{'|'.join(name for name in _MEASURES if len(name) > 1)})s?|m(?=/s))(?:/[a-z]+)?{_POWER}"
    rf"|(?<=\\circ) ?[CF]|(?<=\\circ\}}) ?[CF]){_ENDS_A_VALUE}"
)
_LETTER_UNIT = re.compile(rf"(-?[\d.]+) ?([mgshlL]){_POWER}")
_PERCENT = re.compile(r" ?(?:\\?%|\\text\{ ?per ?cent ?\}|\bper ?cent\b(?![^{}]*\}))")
_CHOICE = re.compile(
    r"(?:\\text\{ ?)?(?:\(([A-E])\)|([A-E])(?:[.:)] |[.:)](?=\})))[ :]*\}? ?(?![,+*/^=]|or\b|and\b)(.+)"
)
_REMARK = re.compile(r"(-?[\d.,/:]+|\d*\\frac\{\d+\}\{\d+\}) \(((?:[A-Z]-)?[^\W\d]{2}[^()\\=+]*|%|)\)")
_BASE = re.compile(r"(-?[\dA-F.]*\d[\dA-F]*)_\{?(\d+)\}?")


@dataclass(frozen=True)
class Answer:
    """Any of `values` will do. `kind` is a known unit or a base, and two answers of different kinds differ."""

    values: tuple[str, ...]
    words: str
    kind: str | None = None
    choice: str | None = None
    percent: bool = False

    def values_against(self, other: "Answer") -> tuple[str, ...]:
        """The values to compare with `other`'s. 25% is 25 or 0.25, unless the other is a percentage too."""
        values = [value.replace("%", "") for value in self.values]
        if self.percent and not other.percent:
            values += [value.replace("%", r"\cdot\frac{1}{100}") for value in self.values]
        return tuple(values)


def read_answer(answer: str, is_gold: bool) -> Answer:
    """Part an answer into its value, its unit and its letter in a multiple choice."""
    text, choice = _respell(answer), None
    if (chosen := _CHOICE.fullmatch(text)) and not re.search(r"\([A-E]\)", chosen[3]) and chosen[3] != "}":
        choice, text = chosen[1] or chosen[2], _respell(_balanced(chosen[3]))
    if is_gold and (remarked := _REMARK.fullmatch(text)) and not re.search(r"\bor\b", remarked[2]):
        text = remarked[1] + ("%" if remarked[2] in ("%", "percent") else "")
        return replace(read_answer(text, is_gold), kind=_measure(remarked[2]))
    words = _words(text)
    if re.fullmatch(r"\(?[A-E]\)?", words):
        return Answer((words.strip("()"),), words.strip("()"), choice=words.strip("()"))
    if words in _COUNTS:
        return Answer((str(_COUNTS.index(words)),), words, choice=choice)
    text = _PERCENT.sub("%", text)
    while factor := _FACTOR.search(text):
        rest = rf"\text{{{factor[2]}}}" if factor[2].strip() else ""
        text = rf"{text[: factor.start()]}\cdot {_FACTORS[factor[1]]}{rest}"
    units = [unit[0].replace("\\text", "") for unit in _UNIT.finditer(text)]
    if "%%" in text or any(_NO_UNIT.search(unit) for unit in units):
        return Answer((), words, choice=choice)
    values, kind = _values_and_kind(text, units, is_gold)
    if kind is None and r"\$" in answer:
        kind = "usd"
    return Answer(values, words, kind, choice, percent="%" in _UNIT.sub("", text))


def _values_and_kind(text: str, units: list[str], is_gold: bool) -> tuple[tuple[str, ...], str | None]:
    """Every value that `text` may stand for, and its known unit or its base."""
    value = _UNIT.sub("", text)
    values = [_E_NOTATION.sub(_written_out, value)]
    if len(units) == 1 and _may_be_variables(units[0]):
        values = [text] if is_gold else [*values, text]
    if re.fullmatch(r"\d+e[-+][1-9]\d?", value):  # Euler's number, perhaps.
        values.append(value)
    if re.fullmatch(r"[a-zA-Z] ?= ?-?[1-9]\d{0,2}(?:,\d{3})+", value):  # One number, or several roots.
        values.append(value.replace(",", ""))
    # In a gold, a lone letter is a variable. Against a gold that is a number, it is a unit.
    if not is_gold and (measured := _LETTER_UNIT.fullmatch(value)):
        values, units = [*values, measured[1]], [measured[2]]
    if is_gold and "=" in value and not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]|[,;<>]", value):
        values = value.split("=")[-1:]
    if based := _BASE.fullmatch(value):
        return tuple(values), f"base {based[2]}"
    kind = _measure("".join(units))
    if kind is None and r"\circ" in value:
        kind = "deg"
    return tuple(values), kind


def _may_be_variables(unit: str) -> bool:
    """As in `2mg` and `3 abc`, but not `2 cm` or `3 men`."""
    return unit == "mg" or bool(re.fullmatch(r" [a-z][^aeiou][a-z]", unit) and not _measure(unit))


def _balanced(rest: str) -> str:
    """What follows a choice's letter may have been inside the same `\\text`."""
    return rf"\text{{{rest}" if rest.count("}") > rest.count("{") else rest


def _words(text: str) -> str:
    """The answer as plain text. Letter case counts in symbols, but not in words."""
    plain = re.sub(r"\\text\{([^{}]*)\}", r"\1", text).rstrip(" .").lstrip()
    plain = plain.casefold() if re.fullmatch(r"[^\W\d_]{2}[^\\^_=+*/]*", plain) else plain
    return re.sub(r"(?<!\d) | (?!\d)", "", plain)


def _measure(unit: str) -> str | None:
    name = re.sub(r"[\W\d]", "", unit).lower()
    return _MEASURES.get(name) or (_MEASURES.get(name.removesuffix("s")) if len(name) > 2 else None)


def _respell(answer: str) -> str:
    """Rewrite an answer as the LaTeX that math-verify reads rightly."""
    text = _SUPERSCRIPTS.sub(lambda power: f"^{{{power[0]}}}", answer)
    text = _VULGAR_FRACTION.sub(lambda part: f"\\frac{{{part[0]}}}", text)
    text = unicodedata.normalize("NFKC", text).replace("\N{FRACTION SLASH}", "}{").translate(_SIGNS)
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    return _POWER_OF_TEN.sub(_written_out, text).strip()


def _written_out(scientific: re.Match[str]) -> str:
    """Write scientific notation as a decimal, exactly: in floating point, 1.1 times 100 is not 110."""
    return f"{Decimal(scientific[1] + 'e' + scientific[2].strip('{( )}')):f}"


def _repeating(whole: str, fixed: str, repeated: str) -> str:
    return rf"\frac{{{int(whole + fixed + repeated) - int(whole + fixed)}}}{{{'9' * len(repeated)}{'0' * len(fixed)}}}"
