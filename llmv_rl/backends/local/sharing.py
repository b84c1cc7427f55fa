"""Choosing how to share prefixes: the fastest strategy that gives a model's own logits, if any does.

A wrong strategy raises no error, so each is checked against the model's own forward pass before it is used.
"""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...errors import VerifierError, VerifierWarning
from ..encoding import Tokens
from .decoder import Decoder, DecoderOutput, KVState, plain_logits, scale_logits
from .forks import run_forks
from .tree import run_tree

# Takes the sequences to read, the stems to keep, the state to go on from, and the most tokens in one pass.
Algorithm = Callable[[Decoder, Sequence[Tokens], Sequence[Tokens], KVState, int], DecoderOutput]

ALGORITHMS: tuple[Algorithm, ...] = (run_tree, run_forks)  # The fastest first.
# The self-check is of text, and each family places its images in its own way. These are tested with frames.
FRAME_MODELS = {"qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "idefics3", "smolvlm"}

# Of the logits' relative error. On a GPU, a trainer may have turned on TF32.
FLOAT32_TOLERANCE = 1e-3
TF32_TOLERANCE = 1e-2
HALF_TOLERANCE = 0.2

# Settings that name a threshold: a length past which a model attends or places its tokens in another way.
_WINDOW = re.compile(r".*window(_size)?")
_OTHER_THRESHOLD = re.compile(r"original_max_position_embeddings|attention_chunk_size|floor_scale|index_topk")

_CHECK_STEM = "Three apples and four pears make seven fruits, and then"
# A state that leaks from one branch into the next shows most just after they part.
_CHECK_ENDINGS = (" we", " the dog", " it rained all day")


@dataclass(frozen=True)
class SharingStrategy:
    """An algorithm, with what a model needs of it. Prompts with equal strategies share their prefixes.

    A model may take a token's place in its pass for its position, so no pass is over `longest_pass`. Phi's rotary
    embeddings change throughout a prompt that reaches a certain position, which is then `long_rotary_position`.
    """

    algorithm: Algorithm
    longest_pass: int
    long_rotary_position: int = 0

    @property
    def is_tree(self) -> bool:
        """Whether one pass takes many branches, and a prefix of several stems is stored once."""
        return self.algorithm is run_tree

    def run(
        self, decoder: Decoder, sequences: Sequence[Tokens], stems: Sequence[Tokens], start: KVState, batch_tokens: int
    ) -> DecoderOutput:
        position = self.long_rotary_position
        with _rotary_reaching(decoder.layers.rotary_emb, position) if position else nullcontext():
            return self.algorithm(decoder, sequences, stems, start, min(batch_tokens, self.longest_pass))


class StrategyChooser:
    """Checks the algorithms on a loaded model: on short texts, and across each threshold once a prompt crosses it.

    A check across a threshold costs as much as a few such prompts, which is why it waits for one.
    """

    def __init__(self, model: Any, tokenizer: Any, max_tokens: int) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._strategies: dict[int, SharingStrategy | None] = {}
        self._has_warned = False

        settings = model.config.get_text_config().to_dict()
        rotary = settings.get("rope_parameters") or {}
        windows = set(_lengths_named(_WINDOW, settings))
        if rotary.get("rope_type") in ("llama3", "yarn") and "llama_4_scaling_beta" not in rotary:
            settings["rope_parameters"] = None  # These are stretched once and for all, whatever the prompt's length.
        other_thresholds = set(_lengths_named(_OTHER_THRESHOLD, settings))
        self._thresholds = sorted({0, *windows, *other_thresholds})
        self._longest_pass = min(other_thresholds, default=2**31)
        self._long_rotary_position = 0
        if rotary.get("rope_type") == "longrope":
            self._long_rotary_position = rotary.get("original_max_position_embeddings", 0)

    def choose(self, length: int, has_frames: bool = False) -> SharingStrategy | None:
        """Give the strategy for a prompt of `length` tokens. `None` means a plain forward pass of its own."""
        if has_frames and self._model.config.model_type not in FRAME_MODELS:
            self._warn("prompts with frames", "that is untested")
            return None
        crossed = max(threshold for threshold in self._thresholds if threshold < length)
        if crossed not in self._strategies:
            try:
                self._strategies[crossed] = self._find_exact_strategy(crossed)
            except torch.OutOfMemoryError as error:
                raise VerifierError(
                    f"out of memory in the self-check for prompts of over {crossed:,} tokens"
                ) from error
        return self._strategies[crossed]

    def _find_exact_strategy(self, threshold: int) -> SharingStrategy | None:
        algorithms = ALGORITHMS
        if threshold:  # What failed on short prompts is not tried on long ones.
            for_short_prompts = self.choose(1)
            if for_short_prompts is None:
                return None
            algorithms = ALGORITHMS[ALGORITHMS.index(for_short_prompts.algorithm) :]
        prompts = f"prompts of over {threshold:,} tokens" if threshold else "its prompts"
        if getattr(self._model.config.get_text_config(), "use_bidirectional_attention", None) in (True, "all"):
            self._warn(prompts, "its attention is not causal")
            return None
        if len({parameter.device for parameter in self._model.parameters()}) > 1:
            self._warn(prompts, "it is spread over devices")
            return None

        next_threshold = min([self._max_tokens, *(later for later in self._thresholds if later > threshold)])
        check = SelfCheck(self._model, self._tokenizer, threshold, next_threshold)
        long_rotary_position = self._long_rotary_position if self._long_rotary_position <= threshold else 0
        for algorithm in algorithms:
            strategy = SharingStrategy(algorithm, self._longest_pass, long_rotary_position)
            fault = check.find_fault(strategy)
            if fault is None:
                return strategy
        self._warn(prompts, f"that is not exact for it ({fault})")
        return None

    def _warn(self, prompts: str, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self._model.config.model_type} shares no prefixes among {prompts}, because {reason}; "
                "taking one forward pass a prompt, which is exact but about ten times slower",
                VerifierWarning,
                stacklevel=2,
            )


class SelfCheck:
    """Holds a strategy to the model's own forward pass, on texts of over `threshold` tokens and at most `limit`."""

    def __init__(self, model: Any, tokenizer: Any, threshold: int, limit: int) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._sequences = self._long_sequences(threshold, limit) if threshold else self._short_sequences(limit)
        self._batch_tokens = min(1024, max(16, threshold // 2))
        logits = [plain_logits(model, {"input_ids": torch.from_numpy(tokens)[None]}) for tokens in self._sequences]
        self._expected = _centred(torch.stack(logits))

    def find_fault(self, strategy: SharingStrategy) -> str | None:
        """Say what is wrong with `strategy`, or give `None` if it is exact."""
        try:
            hidden = strategy.run(Decoder(self._model), self._sequences, [], KVState(), self._batch_tokens).hidden
            logits = scale_logits(self._model, self._model.get_output_embeddings()(hidden).float())
            error = ((_centred(logits) - self._expected).norm(dim=1) / self._expected.norm(dim=1)).mean().item()
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # A model that an algorithm does not suit may fail in any way.
            return f"{type(failure).__name__}: {failure}".splitlines()[0]
        return None if error <= self._tolerance() else f"its logits are off by {error:.2%}"

    def _tolerance(self) -> float:
        if self._model.dtype != torch.float32:
            return HALF_TOLERANCE
        return FLOAT32_TOLERANCE if self._model.device.type == "cpu" else TF32_TOLERANCE

    def _short_sequences(self, limit: int) -> list[Tokens]:
        stem = self._ids(_CHECK_STEM)
        return [np.concatenate([stem, self._ids(ending)])[-limit:] for ending in _CHECK_ENDINGS]

    def _long_sequences(self, threshold: int, limit: int) -> list[Tokens]:
        longer = min(2 * threshold + 8, limit)
        shorter = (threshold + longer + 1) // 2
        # The halves differ, so that it matters whether the first is seen.
        first_half = self._filler("{} + 7, ", longer)[: longer // 2]
        stem = np.concatenate([first_half, self._filler("Nobody rode horse number {} home. ", longer)])
        return [
            np.append(stem[: longer - 1], self._ids(_CHECK_ENDINGS[0])[-1]),
            np.append(stem[: shorter - 1], self._ids(_CHECK_ENDINGS[1])[-1]),
        ]

    def _filler(self, sentence: str, length: int) -> Tokens:
        return self._ids("".join(sentence.format(number) for number in range(length // 3 + 1)))[:length]

    def _ids(self, text: str) -> Tokens:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False, verbose=False), dtype=np.int64)


def _centred(logits: torch.Tensor) -> torch.Tensor:
    return logits - logits.mean(dim=1, keepdim=True)


def _lengths_named(names: re.Pattern[str], settings: Mapping[Any, object]) -> Iterator[int]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _lengths_named(names, value)
        elif type(value) is int and value > 0 and names.fullmatch(str(name)):
            yield value


@contextmanager
def _rotary_reaching(rotary: torch.nn.Module, position: int) -> Iterator[None]:
    """Ask the rotary embeddings for `position` too, as a pass over a whole prompt would."""

    def add_position(module: object, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        states, positions = *arguments, *named.values()
        return (states, torch.nn.functional.pad(positions, (0, 1), value=position)), {}

    def drop_position(module: object, arguments: object, angles: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(table[:, :-1] for table in angles)

    with rotary.register_forward_pre_hook(add_position, with_kwargs=True), rotary.register_forward_hook(drop_position):
        yield
