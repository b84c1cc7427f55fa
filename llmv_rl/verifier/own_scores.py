"""Taking the writer's own score out of an analysis. Whoever reads on would only copy it."""

import re
from functools import cache

from ..scale import Scale
from ..text import SCORE_TAG

_FILLED_TAG = re.compile(rf"{SCORE_TAG}\s*+[^<\s]{{1,12}}+\s*+{SCORE_TAG}", re.IGNORECASE)
_UNFINISHED_TAG = re.compile(r"<score\w{0,2}(?:>\s*+[^<\s]{0,12}+\s*+(?:</?\w{0,7})?)?\Z", re.IGNORECASE)

_MARKS = r"""[*_`"']{0,4}"""
_SLOT = r"(?:(?:attempt|solution|response)[ _][AB12])"
_NOUN = r"(?:score|grade|rating|verdict)"
_LABEL = (
    rf"(?i:(?:{_SLOT}(?:'s|:| -)? )?(?:(?:my|the|its|an?|final|overall|draft|letter|tentative) ){{0,3}}"
    rf"(?:final_)?{_NOUN}(?: for (?:{_SLOT}|[AB]|(?:the|this) \w{{1,12}})|[ _][AB]| \((?:{_SLOT}|[AB])\))?)"
)
_COLON = rf"{_MARKS}(?: ?[:\uff1a]| [-\u2013\u2014\u2192]| ?->|(?=\n)){_MARKS}\s{{0,4}}"
_IS = rf"{_MARKS}(?: ?= ?| (?:is|would be|should be|will be|of)(?: therefore)?:? (?:an? )?)"
_SO = r"(?i:(?:so|thus|therefore|hence|overall),? )?"
_AWARD = (
    rf"{_SO}(?:(?:I|[Ww]e)(?:['\u2019](?:d|ll|m)| would| will| am)? (?i:giv|rat|scor|grad|assign|award)(?:e|ing)? "
    rf"(?i:(?:it|this|(?:this|the) \w{{1,12}}|{_SLOT}) (?:as )?(?:an? )?|an? )"
    rf"|(?i:(?:it|this|(?:this|the) \w{{1,12}}|{_SLOT}) )(?:deserves|earns|merits|(?:gets|receives)(?= an? {_NOUN})) "
    rf"(?:an? )?)(?:{_NOUN} of )?"
)
_LINE = r"^[ \t]{0,8}(?:[-*>#]{1,6} )?"
_CLAUSE = rf"(?:{_LINE}|(?<=[.!?,;:] )|(?<=[.!?({{]))"
_OUT_OF = r"(?: ?/ ?| out of )\w{1,3}"
# What may follow a verdict. After anything else, "A" is an article and "7" the start of a sum.
_ENDS = r"(?=[ \t\r]{0,4}(?:$|[.,;!](?!\w)|[}|]|[-\u2013\u2014] [A-Za-z]{2})| (?:because|since|given|due to)\b| and \D)"
# Trying the patterns everywhere would take milliseconds an analysis, so they are tried only just before these words.
_CUE = re.compile(r"(?:scor|grad|rat|giv)(?:e|ing)(?![a-z])|verdict|assign|award|deserves|earns|merits", re.IGNORECASE)
_BEFORE_A_CUE, _LAST_CHARACTERS = 64, 160


def without_score_tags(text: str) -> str:
    """Drop each filled or unfinished score tag. One that is only mentioned becomes "[tag]"."""
    text = _FILLED_TAG.sub("", _UNFINISHED_TAG.sub("", text))
    return re.sub(SCORE_TAG, "[tag]", text, flags=re.IGNORECASE)


def without_verdicts(text: str, scale: Scale) -> str:
    """Drop "Score: A", "I would give it a 7/9" and their like. Text that has none comes back as it is."""
    anywhere, at_the_end = _patterns(scale)
    kept, copied, tried = "", 0, 0
    for cue in _CUE.finditer(text):
        for start in range(max(copied, tried, cue.start() - _BEFORE_A_CUE), cue.start() + 1):
            if found := anywhere.match(text, start):
                kept += text[copied : found.start()]
                copied = found.end()
                break
        tried = cue.start() + 1
    kept += text[copied:]
    for _ in range(2):  # A pair has two.
        end = len(kept.rstrip())
        if not (found := at_the_end.search(kept, max(0, end - _LAST_CHARACTERS), end)):
            break
        kept = kept[: found.start()]
    return text if kept == text else kept.strip()


@cache
def _patterns(scale: Scale) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """What is a verdict wherever it stands, and what only at the end, where the writer was told to put it.

    A number needs more proof than a letter or a word, since the task itself may be about scores.
    """
    spellings = sorted({each.strip() for token in scale.tokens for each in scale.spellings(token)}, reverse=True)
    token = "|".join(map(re.escape, spellings))
    word = "|".join(re.escape(each) for each in spellings if not each.isdigit()) or "(?!)"
    number = r"\d{1,3}(?:\.\d{1,2})?"
    on_scale, sure = _value(token), _value(rf"{word}|{number}(?={_OUT_OF})")
    any_grade = _value(rf"{token}|{number}%?|[A-F]")
    anywhere = [
        rf"(?:{_CLAUSE}|(?<!\w)(?=[*_\"]{{0,3}}[A-Z])){_SO}{_MARKS}{_LABEL}{_COLON}{on_scale}",
        rf"(?:{_LINE}|(?<!\w)){_SO}{_MARKS}{_LABEL}{_COLON}{sure}",
        rf"(?:{_CLAUSE}|(?<=think )|(?<= so )){_SO}{_MARKS}{_LABEL}{_IS}{sure}",
        rf"(?<!\w){_AWARD}(?:{on_scale}|{sure})",
    ]
    at_the_end = [
        rf"{_CLAUSE}{_SO}{_MARKS}{_LABEL}{_COLON}{any_grade}",
        rf"{_CLAUSE}{_SO}{_MARKS}{_LABEL}(?:{_IS}| ){on_scale}",
        rf"{_CLAUSE}{_MARKS}(?i:{_SLOT}){_COLON}{on_scale}",
        rf"{_CLAUSE}{_MARKS}(?i:(?:final )?answer){_COLON}{_value(word)}",
        rf"{_LINE}(?:{on_scale}|[AB]: {_value(word)})",
        rf"\[\[(?:{token})\]\]\.?",
    ]
    return re.compile("|".join(anywhere), re.MULTILINE), re.compile(rf"(?:{'|'.join(at_the_end)})\Z", re.MULTILINE)


def _value(choices: str) -> str:
    opening, closing = r"""[*_`"'$(\[<]{0,4}(?:\\boxed\{(?:\\text\{)?)?""", r"""[*_`"'$)\]}>]{0,4}+"""
    gloss = r"(?: \([^()\n]{1,60}\))?"
    return rf"{opening}(?:{choices})(?!\w)[+-]?(?:{_OUT_OF})?{closing}{gloss}{_MARKS}{_ENDS}[.,;!]?{_MARKS}"
