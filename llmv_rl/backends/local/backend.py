"""Exact score probabilities from a transformers model in this process.

`read` packs groups into batches, encodes each batch, runs it by a `SharingStrategy`, and hands the last hidden states
to a `ScoreHead`. A score depends on the other prompts of its call by rounding alone. Outside a session, it does not
depend on earlier calls at all.
"""

import hashlib
import logging
import threading
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache

from ...errors import VerifierError, check_count
from ...scale import Scale
from ...trajectory import Frame
from ..base import Analysis, Prompt, Reading
from ..encoding import EncodedPrompt, PromptEncoder, Tokens, common_prefix, prompt_limit
from ..template import sees_frames
from .decoder import Decoder, KVState, ScoreHead, plain_logits
from .frames import FrameTable
from .generation import sample_analyses
from .loading import LoadedModel, ModelSource
from .sharing import SharingStrategy, StrategyChooser

logger = logging.getLogger(__name__)

# The default `batch_tokens`, and the least that it falls to when memory runs out.
GPU_BATCH_TOKENS = 16_384
CPU_BATCH_TOKENS = 2048
SMALLEST_BATCH_TOKENS = 64
# A batch is planned as one prefix tree, and takes as many passes as it needs. These bound its memory on the host,
# and that of its frames' features.
CHARACTERS_A_BATCH = 500_000
FRAMES_A_BATCH = 64
# The most that is kept: of stems in a session, and of preambles and readings between calls.
SESSION_TOKENS = 16_384
PREAMBLE_TOKENS = 4096
READINGS = 16_384

# Scoring switches a model's attention and adapters, and two backends may share one model.
_MODEL_LOCK = threading.RLock()


class PrefixCache:
    """What is kept between calls, for as long as the weights have this `stamp`. Neither kind changes a bit of a score.

    A preamble has a pass of its own whether or not it was kept. Readings are reused only for the very batch that
    they were read in, since its other prompts decide their rounding.
    """

    def __init__(self, stamp: object = None) -> None:
        self.stamp = stamp
        self.preambles: LRUCache[object, KVState] = LRUCache(PREAMBLE_TOKENS, lambda state: sum(map(len, state.stems)))
        self._batches: LRUCache[object, dict[bytes, Reading]] = LRUCache(READINGS, len)

    def get_readings(self, batch: Sequence[Prompt], scale: Scale) -> list[Reading] | None:
        digests = [_digest(prompt) for prompt in batch]
        known = self._batches.get((scale, frozenset(digests)))
        return None if known is None else [replace(known[digest], computed_tokens=0) for digest in digests]

    def add_readings(self, batch: Sequence[Prompt], scale: Scale, readings: Sequence[Reading]) -> None:
        if len(batch) <= READINGS and not any(prompt.frames for prompt in batch):  # Frames seldom repeat.
            known = dict(zip(map(_digest, batch), readings, strict=True))
            self._batches[scale, frozenset(known)] = known


@dataclass
class SessionState:
    """What a session keeps from one call to the next: its frames, in the decoder, and its stems."""

    stamp: object = None
    decoder: Decoder | None = None
    stems: dict[SharingStrategy, KVState] = field(default_factory=dict)


@dataclass(frozen=True)
class _QueuedPrompts:
    """Prompts whose [prompts, spellings] log-probabilities the device may still be computing."""

    indices: list[int]
    encoded: list[EncodedPrompt]
    log_probabilities: torch.Tensor
    computed_tokens: Tokens

    def wait(self, head: ScoreHead) -> dict[int, Reading]:
        by_score = head.sum_spellings(self.log_probabilities)
        probabilities = by_score.softmax(1).tolist()
        masses = by_score.exp().sum(1).tolist()
        return {
            index: Reading(
                probabilities[row],
                masses[row],
                prompt_tokens=len(self.encoded[row].tokens),
                computed_tokens=int(self.computed_tokens[row]),
                shortened=self.encoded[row].shortened,
            )
            for row, index in enumerate(self.indices)
        }


class TransformersBackend:
    """Reads every score token's probability from the logits, computing shared prefixes once.

    Args:
        batch_tokens: the most tokens in one forward pass, which groups fill together.
        max_prompt_tokens: longer prompts are shortened, as are those past the model's context.
        share_prefixes: if false, each prompt gets a plain forward pass, which is a reference for tests and benchmarks.
    """

    def __init__(
        self,
        source: ModelSource | LoadedModel,
        batch_tokens: int | None = None,
        max_prompt_tokens: int | None = None,
        share_prefixes: bool = True,
    ) -> None:
        for name, value in (("batch_tokens", batch_tokens), ("max_prompt_tokens", max_prompt_tokens)):
            if value is not None:
                check_count(name, value)
        self.source = source
        self.batch_tokens = batch_tokens
        self.max_prompt_tokens = max_prompt_tokens
        self.share_prefixes = share_prefixes
        self._heads: dict[Scale, ScoreHead] = {}
        self._cache = PrefixCache()

    def __reduce__(self) -> tuple[Any, ...]:
        return TransformersBackend, (self.source, self.batch_tokens, self.max_prompt_tokens, self.share_prefixes)

    def read(self, prompts: Sequence[Prompt], scale: Scale, session: SessionState | None = None) -> list[Reading]:
        head = self._head(scale)
        readings: dict[int, Reading] = {}
        with self._scoring():
            self._drop_what_other_weights_computed(session)
            # All batches are queued before any is awaited, so the host prepares one while a GPU runs the one before.
            batches = _pack_groups(prompts)
            queued: list[_QueuedPrompts] = []
            for batch in batches:
                known = None if session else self._cache.get_readings([prompts[index] for index in batch], scale)
                if known is None:
                    queued += self._queue(prompts, batch, head, session)
                else:
                    readings.update(zip(batch, known, strict=True))
            for each in queued:
                readings.update(each.wait(head))
            if session is None:
                for batch in batches:
                    self._cache.add_readings([prompts[i] for i in batch], scale, [readings[i] for i in batch])
        return [readings[index] for index in range(len(prompts))]

    def analyse(self, prompts: Sequence[Prompt], max_tokens: int, seeds: Sequence[int]) -> list[Analysis]:
        with self._scoring():
            frame_tokens = partial(self._frame_tokens, Decoder(self.source.model))
            encoded = self.encoder.encode(prompts, frame_tokens, max_tokens=self.prompt_limit - max_tokens)
            return sample_analyses(self.source.model, self.source.processor, self.encoder, encoded, seeds, max_tokens)

    def session(self) -> "Session":
        return Session(self)

    def check_scale(self, scale: Scale) -> None:
        """Check the scale against the tokenizer and only then load the weights."""
        self._head(scale)
        self.source.model  # noqa: B018

    def check_frames(self) -> None:
        if not sees_frames(self.source.processor):
            raise ValueError(f"{self.source.name} reads text only; score frames with a vision model such as Qwen3-VL")

    def forget(self) -> None:
        """Free what is kept between calls."""
        self._cache = PrefixCache()

    def strategy(self, length: int = 1) -> SharingStrategy | None:
        """Say how prompts of `length` tokens share their prefixes. `None` means a plain forward pass for each."""
        with self._scoring():
            return self._choose_strategy(length)

    @cached_property
    def identity(self) -> str | None:
        return self.source.identity and f"transformers {self.source.identity} {self.prompt_limit}"

    def weights_version(self) -> str:
        return self.source.weights_version

    @property
    def prompt_limit(self) -> int:
        return prompt_limit(self.source.config, self.max_prompt_tokens)

    @property
    def session_characters(self) -> int:
        """How much text one session should take: enough for a round to fill a pass, while its stems can all be kept."""
        strategy = self.strategy()
        if strategy is None or not strategy.is_tree:  # Then groups share no passes, and gain nothing from company.
            return 0
        return min(SESSION_TOKENS, 4 * self._pass_tokens)

    @cached_property
    def encoder(self) -> PromptEncoder:
        return PromptEncoder(self.source.processor, self.prompt_limit)

    def _queue(
        self, prompts: Sequence[Prompt], batch: list[int], head: ScoreHead, session: SessionState | None
    ) -> list[_QueuedPrompts]:
        """Start the prompts with the indices in `batch` on the device, in one run for each strategy among them."""
        decoder = session.decoder if session and session.decoder else Decoder(self.source.model)
        frame_tokens = partial(self._frame_tokens, decoder)
        all_encoded = self.encoder.encode([prompts[i] for i in batch], frame_tokens, with_stems=session is not None)
        by_strategy: dict[SharingStrategy | None, dict[int, EncodedPrompt]] = {}
        for index, each in zip(batch, all_encoded, strict=True):
            strategy = self._choose_strategy(len(each.tokens), bool(each.prompt.frames))
            by_strategy.setdefault(strategy, {})[index] = each

        queued = []
        for strategy, members in by_strategy.items():
            encoded = list(members.values())
            if strategy is None:
                log_probabilities = torch.cat([head.from_logits(self._run_plain(decoder, each)) for each in encoded])
                computed_tokens = np.array([len(each.tokens) for each in encoded])
            else:
                log_probabilities, computed_tokens = self._run_shared(strategy, decoder, encoded, head, session)
            queued.append(_QueuedPrompts(list(members), encoded, log_probabilities, computed_tokens))
        return queued

    def _run_shared(
        self,
        strategy: SharingStrategy,
        decoder: Decoder,
        encoded: Sequence[EncodedPrompt],
        head: ScoreHead,
        session: SessionState | None,
    ) -> tuple[torch.Tensor, Tokens]:
        """Give the prompts' log-probabilities and computed tokens. If memory runs out, go on with smaller passes."""
        sequences = [each.tokens for each in encoded]
        while True:
            try:
                start, preamble_tokens = self._starting_state(strategy, decoder, encoded, session)
                stems = _stems_to_keep(encoded, start.stems, strategy) if session else []
                output = strategy.run(decoder, sequences, stems, start, self._pass_tokens)
                log_probabilities = head.from_hidden(decoder.model, output.hidden)
                break
            except torch.OutOfMemoryError as error:
                if self._pass_tokens <= SMALLEST_BATCH_TOKENS:
                    raise VerifierError(f"out of memory even in batches of {self._pass_tokens} tokens") from error
            logger.warning("out of memory in batches of %d tokens; going on with half as many", self._pass_tokens)
            self.batch_tokens = self._pass_tokens // 2
            start = KVState()
            if session:  # Its stems make room, and this call keeps none.
                session.stems.clear()
                session = None
        if session:
            session.stems[strategy] = output.kv_state
        output.computed_tokens[0] += preamble_tokens
        return log_probabilities, output.computed_tokens

    def _starting_state(
        self,
        strategy: SharingStrategy,
        decoder: Decoder,
        encoded: Sequence[EncodedPrompt],
        session: SessionState | None,
    ) -> tuple[KVState, int]:
        """Give the session's stems if they are of use, or else the preambles, and the tokens computed for that."""
        earlier = session.stems.get(strategy, KVState()) if session else KVState()
        preambles = _distinct([each.tokens[: each.preamble_length] for each in encoded])
        fits_the_cache = 0 < sum(map(len, preambles)) <= PREAMBLE_TOKENS
        if not fits_the_cache or any(_are_continued(preambles, earlier.stems)):
            return earlier, 0
        key = strategy, frozenset(preamble.tobytes() for preamble in preambles)
        if key in self._cache.preambles:
            return self._cache.preambles[key], 0
        output = strategy.run(decoder, preambles, preambles, KVState(), self._pass_tokens)
        self._cache.preambles[key] = output.kv_state
        return output.kv_state, int(output.computed_tokens.sum())

    def _run_plain(self, decoder: Decoder, encoded: EncodedPrompt) -> torch.Tensor:
        inputs = {"input_ids": torch.from_numpy(encoded.tokens)[None]}
        if decoder.frames is not None and encoded.prompt.frames:
            inputs = decoder.frames.model_inputs(self.encoder.render(encoded.prompt), encoded.prompt.frames)
        return plain_logits(decoder.model, inputs)[None]

    def _frame_tokens(self, decoder: Decoder, frame: Frame) -> Tokens:
        if decoder.frames is None:
            self.check_frames()
            placeholder = self.encoder.template.image_placeholder
            decoder.frames = FrameTable(self.source.model, self.source.processor, placeholder)
        return decoder.frames.tokens(frame)

    def _drop_what_other_weights_computed(self, session: SessionState | None) -> None:
        stamp = self.source.weights_stamp()
        if stamp != self._cache.stamp:
            self._cache = PrefixCache(stamp)
        if session and stamp != session.stamp:
            session.stamp = stamp
            session.decoder = Decoder(self.source.model)
            session.stems.clear()

    def _choose_strategy(self, length: int, has_frames: bool = False) -> SharingStrategy | None:
        return self._chooser.choose(length, has_frames) if self.share_prefixes else None

    @cached_property
    def _chooser(self) -> StrategyChooser:
        return StrategyChooser(self.source.model, self.encoder.tokenizer, self.prompt_limit)

    @property
    def _pass_tokens(self) -> int:
        return self.batch_tokens or (GPU_BATCH_TOKENS if self.source.model.device.type == "cuda" else CPU_BATCH_TOKENS)

    def _head(self, scale: Scale) -> ScoreHead:
        if scale not in self._heads:
            self._heads[scale] = ScoreHead(self.encoder.score_ids(scale))
        return self._heads[scale]

    @contextmanager
    def _scoring(self) -> Iterator[None]:
        device = self.source.model.device.type
        with _MODEL_LOCK, self.source.scoring(), torch.no_grad(), torch.autocast(device, enabled=False):
            # cuDNN's attention, the default on an H100, plans anew for every shape, and ours seldom repeat.
            was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
            torch.backends.cuda.enable_cudnn_sdp(False)
            try:
                yield
            finally:
                torch.backends.cuda.enable_cudnn_sdp(was_enabled)


class Session:
    """The backend, with each prompt's stem and frames kept computed until the next call."""

    def __init__(self, backend: TransformersBackend) -> None:
        self._backend = backend
        self._state = SessionState()

    def read(self, prompts: Sequence[Prompt], scale: Scale) -> list[Reading]:
        return self._backend.read(prompts, scale, self._state)

    @property
    def identity(self) -> str | None:
        return self._backend.identity

    def weights_version(self) -> str:
        return self._backend.weights_version()


def _pack_groups(prompts: Sequence[Prompt]) -> list[list[int]]:
    """Put the prompts' indices into batches of whole groups. A group that is past a limit by itself goes alone."""
    groups: dict[int, list[int]] = {}
    for index, prompt in enumerate(prompts):
        groups.setdefault(prompt.group, []).append(index)
    batches: list[list[int]] = []
    characters = frames = 0
    for group in groups.values():
        group_characters = sum(len(prompts[index].text) + len(prompts[index].prefill) for index in group)
        group_frames = len({frame for index in group for frame in prompts[index].frames})
        if not batches or characters + group_characters > CHARACTERS_A_BATCH or frames + group_frames > FRAMES_A_BATCH:
            batches.append([])
            characters = frames = 0
        batches[-1] += group
        characters += group_characters
        frames += group_frames
    return batches


def _stems_to_keep(
    encoded: Sequence[EncodedPrompt], earlier: Sequence[Tokens], strategy: SharingStrategy
) -> list[Tokens]:
    """Choose the batch's stems, and then the `earlier` ones that none of those continues, up to `SESSION_TOKENS`."""
    stems = _distinct([each.tokens[: each.stem_length] for each in encoded])
    stems += [
        stem for stem, is_continued in zip(earlier, _are_continued(earlier, stems), strict=True) if not is_continued
    ]
    tokens = 0
    for index, stem in enumerate(stems):
        tokens += len(stem)
        if index and strategy.is_tree:  # What neighbours share is stored once.
            tokens -= common_prefix(stems[index - 1], stem)
        if index and tokens > SESSION_TOKENS:
            return stems[:index]
    return stems


def _distinct(prefixes: Sequence[Tokens]) -> list[Tokens]:
    """Give each prefix that is not empty once, as a copy that does not keep its whole prompt alive."""
    by_content = {prefix.tobytes(): prefix for prefix in prefixes if len(prefix)}
    return [prefix.copy() for prefix in by_content.values()]


def _are_continued(prefixes: Sequence[Tokens], sequences: Sequence[Tokens]) -> list[bool]:
    """Say for each prefix whether one of the sequences starts with it."""
    in_order = sorted(sequence.tobytes() for sequence in sequences)
    answers = []
    for prefix in prefixes:
        content = prefix.tobytes()
        place = bisect_left(in_order, content)
        answers.append(place < len(in_order) and in_order[place].startswith(content))
    return answers


def _digest(prompt: Prompt) -> bytes:
    parts = [(part.digest,) if isinstance(part, Frame) else part for part in prompt.parts]
    return hashlib.blake2b(ascii((parts, prompt.prefill)).encode(), digest_size=16).digest()
