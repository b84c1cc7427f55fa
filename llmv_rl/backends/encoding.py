"""Prompts and scales as token ids, with prompts shortened until they fit the model's context."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..scale import Scale
from ..text import shorten, token_breaker
from ..trajectory import Frame
from .base import Excerpt, Part, Prompt, PromptRefused
from .template import TurnTemplate, merge_text

Tokens = NDArray[np.int64]
FrameTokens = Callable[[Frame], Tokens]

DEFAULT_MAX_PROMPT_TOKENS = 32_768
SHORTEST_EXCERPT = 48
# No excerpt with more characters than this for each token of the context can fit.
MOST_CHARACTERS_A_TOKEN = 32

# Tokens merge across the boundaries of a prompt's parts, so texts are cut between the first two words of a line.
_CUT = re.compile(r"\n[^\n]*?[a-z](?= [a-z])")
_TEXT_TO_TEST_CUTS = "So:\n\n the sum's 12, and\nit is <b>not so</b>.\r\n\tx y  z\né a b\n"


@dataclass(frozen=True)
class EncodedPrompt:
    """A prompt as it fitted, and its tokens.

    The first `preamble_length` tokens come before any text of a user's, and so are the same in every call.
    The first `stem_length` tokens are worth keeping in a session.
    """

    prompt: Prompt
    tokens: Tokens
    shortened: bool
    preamble_length: int
    stem_length: int


class PromptEncoder:
    """Wraps prompts in a model's chat template and tokenizes them. `processor` is its tokenizer or processor."""

    def __init__(self, processor: Any, max_tokens: int) -> None:
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.max_tokens = max_tokens
        self.template = TurnTemplate.from_processor(processor)
        self._tokenize_texts = PieceTokenizer(self.tokenizer)
        added = self.tokenizer.added_tokens_decoder.values()
        control = [token.content for token in added if token.special or re.fullmatch(r"[<\[].*[>\]]", token.content)]
        self._escape = token_breaker(control)

    def score_ids(self, scale: Scale) -> list[list[int]]:
        return score_token_ids(scale, self._ids_of)

    def render(self, prompt: Prompt) -> str:
        """Give the whole text that the model reads, with a placeholder for each frame."""
        pieces = self._pieces(prompt.parts, prompt.prefill)
        return "".join(piece if isinstance(piece, str) else self.template.image_placeholder for piece in pieces)

    def encode(
        self,
        prompts: Sequence[Prompt],
        frame_tokens: FrameTokens | None = None,
        with_stems: bool = False,
        max_tokens: int | None = None,
    ) -> list[EncodedPrompt]:
        """Tokenize prompts, shortening those that are too long. Without `frame_tokens`, frames take no tokens."""
        limit = self.max_tokens if max_tokens is None else max_tokens
        tokens_of = frame_tokens or _no_tokens

        def tokenize(batch: Sequence[Prompt]) -> list[Tokens]:
            return self._tokenize([self._pieces(prompt.parts, prompt.prefill) for prompt in batch], tokens_of)

        fitted = [_cap_excerpts(prompt, limit * MOST_CHARACTERS_A_TOKEN) for prompt in prompts]
        sequences = tokenize(fitted)
        for index, prompt in enumerate(prompts):
            if len(sequences[index]) > limit:
                fitted[index] = fit(prompt, limit, lambda shorter: len(tokenize([shorter])[0]))
                sequences[index] = tokenize([fitted[index]])[0]

        preambles = [tuple(takewhile(lambda part: isinstance(part, str), prompt.parts[:-1])) for prompt in fitted]
        preamble_lengths = self._prefix_lengths(preambles, sequences, tokens_of)
        stem_lengths = [0] * len(prompts)
        if with_stems:
            stems = [prompt.parts[: prompt.stem] for prompt in fitted]
            stem_lengths = self._prefix_lengths(stems, sequences, tokens_of)
        return [
            EncodedPrompt(fitted[i], sequences[i], fitted[i] is not prompts[i], preamble_lengths[i], stem_lengths[i])
            for i in range(len(prompts))
        ]

    def _prefix_lengths(
        self, prefixes: Sequence[tuple[Part, ...]], sequences: Sequence[Tokens], frame_tokens: FrameTokens
    ) -> list[int]:
        """Count how many of each sequence's tokens follow from the parts in its prefix alone."""
        distinct = list(dict.fromkeys(prefixes))
        tokenized = self._tokenize([self._pieces(parts, None) for parts in distinct], frame_tokens)
        tokens_of = dict(zip(distinct, tokenized, strict=True))
        # The last token may merge with what follows it, and then differently the next time.
        return [
            common_prefix(tokens_of[prefix][:-1], sequence[:-1])
            for prefix, sequence in zip(prefixes, sequences, strict=True)
        ]

    def _pieces(self, parts: Sequence[Part], prefill: str | None) -> list[str | Frame]:
        pieces = merge_text(parts, self._escape)
        pieces[0] = f"{self.template.opening}{pieces[0]}"
        if prefill is not None:
            pieces[-1] = f"{pieces[-1]}{self.template.closing}{self._escape(prefill)}"
        return pieces

    def _tokenize(self, prompts: Sequence[Sequence[str | Frame]], frame_tokens: FrameTokens) -> list[Tokens]:
        texts = list(dict.fromkeys(piece for pieces in prompts for piece in pieces if isinstance(piece, str)))
        ids = dict(zip(texts, self._tokenize_texts(texts), strict=True))
        return [
            np.concatenate([ids[piece] if isinstance(piece, str) else frame_tokens(piece) for piece in pieces])
            for pieces in prompts
        ]

    def _ids_of(self, spelling: str) -> list[int]:
        # SentencePiece encodes "A" as " A", so the bare token is found only in the vocabulary.
        candidates = [self.tokenizer.convert_tokens_to_ids(spelling)]
        encoded = self.tokenizer.encode(spelling, add_special_tokens=False)
        if len(encoded) == 1:
            candidates += encoded
        return [i for i in candidates if i is not None and self.tokenizer.decode([i]).strip() == spelling.strip()]


class PieceTokenizer:
    """Gives the ids that a tokenizer gives for whole texts, but tokenizes what they repeat only once."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __call__(self, texts: Sequence[str]) -> list[Tokens]:
        return self._in_pieces(texts) if self._may_cut else self._whole(texts)

    @cached_property
    def _may_cut(self) -> bool:
        """Cutting is exact only if the tokenizer splits between words before it merges, and marks no text's start."""
        splitter = getattr(getattr(self._tokenizer, "backend_tokenizer", None), "pre_tokenizer", None)
        return (
            splitter is not None
            and [span for _, span in splitter.pre_tokenize_str("of the")] == [(0, 2), (2, 6)]
            and not any(_spans_a_cut(token) for token in self._tokenizer.added_tokens_decoder.values())
            and np.array_equal(self._in_pieces([_TEXT_TO_TEST_CUTS])[0], self._whole([_TEXT_TO_TEST_CUTS])[0])
        )

    def _in_pieces(self, texts: Sequence[str]) -> list[Tokens]:
        cut_texts = [_cut(text) for text in texts]
        distinct = list(dict.fromkeys(piece for pieces in cut_texts for piece in pieces))
        ids = dict(zip(distinct, self._whole(distinct), strict=True))
        return [np.concatenate([ids[piece] for piece in pieces]) for pieces in cut_texts]

    def _whole(self, texts: Sequence[str]) -> list[Tokens]:
        batch = self._tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [np.array(ids, dtype=np.int64) for ids in batch["input_ids"]]


def score_token_ids(scale: Scale, ids_of: Callable[[str], Sequence[int]]) -> list[list[int]]:
    """For each score, give the ids of all its one-token spellings. `ids_of` finds those of one spelling."""
    score_ids = []
    for score in scale.tokens:
        ids = {token for spelling in scale.spellings(score) for token in ids_of(spelling)}
        if not ids:
            raise ValueError(f"score {score!r} is not one token for this model's tokenizer; use another scale")
        score_ids.append(sorted(ids))
    return score_ids


def prompt_limit(config: Any, max_prompt_tokens: int | None = None) -> int:
    """Give the most tokens that a model in this process reads of one prompt, from its transformers config."""
    limit = max_prompt_tokens or DEFAULT_MAX_PROMPT_TOKENS
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    return min(limit, context) if context else limit


def fit(prompt: Prompt, max_tokens: int, count_tokens: Callable[[Prompt], int]) -> Prompt:
    """Shorten a prompt's excerpts, the longest first, until it fits. One that fits is given back as the same object."""
    cap = min(_longest_excerpt(prompt), max_tokens * MOST_CHARACTERS_A_TOKEN)
    while True:
        fitted = _cap_excerpts(prompt, cap)
        tokens = count_tokens(fitted)
        if tokens <= max_tokens:
            return fitted
        if cap <= SHORTEST_EXCERPT:
            raise PromptRefused(
                f"a prompt needs {tokens:,} tokens even when shortened, and the limit is {max_tokens:,}; "
                "use fewer frames or shorter criteria, or raise max_prompt_tokens"
            )
        cap = max(SHORTEST_EXCERPT, int(cap * min(0.95, max_tokens / tokens)))


def as_images(frames: Sequence[Frame]) -> list[Any]:
    """Give frames as the PIL images that processors take. Text needs no PIL, so it is imported only here."""
    from PIL import Image

    return [Image.fromarray(frame.pixels) for frame in frames]


def common_prefix(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def _cap_excerpts(prompt: Prompt, characters: int) -> Prompt:
    if _longest_excerpt(prompt) <= characters:
        return prompt
    parts = (Excerpt(shorten(part.text, characters)) if isinstance(part, Excerpt) else part for part in prompt.parts)
    return replace(prompt, parts=tuple(parts))


def _longest_excerpt(prompt: Prompt) -> int:
    return max((len(part.text) for part in prompt.parts if isinstance(part, Excerpt)), default=0)


def _no_tokens(frame: Frame) -> Tokens:
    return np.zeros(0, dtype=np.int64)


def _cut(text: str) -> list[str]:
    cuts = [0, *(match.end() for match in _CUT.finditer(text)), len(text)]
    return [text[start:stop] for start, stop in pairwise(cuts)]


def _spans_a_cut(added_token: Any) -> bool:
    """An added token may hold a space between words, or swallow the one that follows it."""
    holds_a_space = re.search(r"[a-z] |^ [a-z]", added_token.content)
    swallows_a_space = added_token.rstrip and re.search(r"[a-z]$", added_token.content)
    return bool(holds_a_space or swallows_a_space)
