"""The score cache: readings and analyses kept on disk, in SQLite."""

import hashlib
import inspect
import json
import os
import sqlite3
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ..backends.base import Backend, Part, Prompt, Reading, Replaceable
from ..backends.check import check_reading
from ..errors import VerifierError, VerifierWarning
from ..scale import Scale
from ..trajectory import Frame

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"llmv")
LOCK_SECONDS = 120

Result = TypeVar("Result")

# A child that is forked during a transaction inherits SQLite's note of the lock, and waits for it for ever.
_TRANSACTION = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_TRANSACTION.acquire, after_in_parent=_TRANSACTION.release, after_in_child=_TRANSACTION.release
    )


def cache_key(settings: Any, prompt: Prompt | None = None) -> bytes:
    """A digest of JSON `settings` and of all that the model sees of `prompt`."""
    if prompt is not None:
        settings = [settings, [_part_as_json(part) for part in prompt.parts], prompt.prefill]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).digest()


def _part_as_json(part: Part) -> Any:
    if isinstance(part, Frame):
        return {"frame": part.digest}
    return part if isinstance(part, str) else [part.text]


class _Unavailable(VerifierError):
    """The disk is full, or the file is locked or read-only."""


class ScoreCache:
    """JSON values by key. Each call has its own connection and transaction, so threads and processes can share it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._has_warned = False
        with self._transaction("IMMEDIATE") as database:
            owner, version, tables, page_size = (
                database.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("application_id", "user_version", "schema_version", "page_size")
            )
            if (owner, tables) == (0, 0):
                database.execute("CREATE TABLE entries (key BLOB PRIMARY KEY, value BLOB, digest BLOB) WITHOUT ROWID")
                database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            elif owner != APPLICATION_ID:
                raise VerifierError(f"{self.path} is another program's database, not a score cache")
            elif version > FORMAT_VERSION:
                raise VerifierError(f"the score cache {self.path} was written by a newer llmv-rl (format {version})")
            elif self.path.stat().st_size % page_size:  # SQLite would read the lost end of a page as zeros.
                raise VerifierError(f"the score cache {self.path} is cut off; move it away to start anew")

    def get(self, keys: Iterable[bytes]) -> dict[bytes, Any]:
        found = {}
        with self._transaction("DEFERRED") as database:
            for key in keys:
                for value, digest in database.execute("SELECT value, digest FROM entries WHERE key = ?", (key,)):
                    # SQLite checks its own structure, but would hand over a changed digit.
                    if not isinstance(value, bytes) or digest != _digest(key, value):
                        raise VerifierError(f"the score cache {self.path} is damaged; move it away to start anew")
                    found[key] = json.loads(value)
        return found

    def add(self, entries: Mapping[bytes, Any]) -> dict[bytes, Any]:
        """Store `entries` and give them back. The first writer of a key wins, so that all see one value."""
        encoded = {key: json.dumps(value).encode() for key, value in entries.items()}
        rows = [(key, value, _digest(key, value)) for key, value in encoded.items()]
        try:
            with self._transaction("IMMEDIATE") as database:
                database.executemany("INSERT OR IGNORE INTO entries VALUES (?, ?, ?)", rows)
        except _Unavailable as error:  # The scores are sound, so the run can go on.
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(f"{error}; it has stopped keeping new scores", VerifierWarning, stacklevel=2)
            return dict(entries)
        return self.get(entries)

    @contextmanager
    def _transaction(self, kind: str) -> Iterator[sqlite3.Connection]:
        # The default journal, because WAL fails on the network file systems that clusters share.
        try:
            with (
                _TRANSACTION,
                closing(sqlite3.connect(self.path, timeout=LOCK_SECONDS, isolation_level=None)) as database,
                database,
            ):
                database.execute(f"BEGIN {kind}")
                yield database
        except sqlite3.OperationalError as error:
            raise _Unavailable(f"cannot use the score cache {self.path}: {error}") from None
        except sqlite3.DatabaseError as error:
            raise VerifierError(f"{self.path} is a damaged score cache, or none at all ({error})") from None


def _digest(key: bytes, value: bytes) -> bytes:
    return hashlib.blake2b(key + value, digest_size=8).digest()


class CacheNamespace:
    """One model's part of the cache, for the length of one batch. `name` goes into every key."""

    def __init__(self, cache: ScoreCache, model: object, identity: str | None) -> None:
        self.name = identity
        self._cache = cache
        self._model = model
        self._weights_version = None
        if isinstance(model, Replaceable):
            self._weights_version = model.weights_version()
            # The first weights that a cache meets keep the bare identity, which is all that its oldest keys hold.
            key = cache_key(["edition", model.identity])
            digest = cache_key(self._weights_version).hex()
            first_digest = (cache.get([key]) or cache.add({key: digest}))[key]
            self.name = model.identity if digest == first_digest else f"{model.identity} {digest}"

    def fill(
        self,
        keys: Sequence[bytes],
        ask: Callable[..., Sequence[Result]],
        arguments: Sequence[Any],
        as_json: Callable[[Result], Any],
    ) -> tuple[list[Result], dict[bytes, Any]]:
        """Call `ask` for one result a key, and store them. If that fails, what was paid for is kept."""
        finished: dict[int, Result] = {}
        try:
            reports_progress = "finished" in inspect.signature(ask).parameters
            results = list(ask(*arguments, finished=finished) if reports_progress else ask(*arguments))
            check_length(results, keys)
            finished = dict(enumerate(results))
            return results, self._add({key: as_json(result) for key, result in zip(keys, results, strict=True)})
        except BaseException:
            sound = {}
            for index, result in finished.copy().items():
                with suppress(VerifierError):
                    sound[keys[index]] = as_json(result)
            with suppress(VerifierError):  # The first failure is the one to report.
                self._add(sound)
            raise

    def _add(self, entries: Mapping[bytes, Any]) -> dict[bytes, Any]:
        if not entries:
            return {}
        if isinstance(self._model, Replaceable) and self._model.weights_version() != self._weights_version:
            raise VerifierError("the server's weights changed in the middle of a batch, so its scores are not kept")
        return self._cache.add(entries)


def read_through_cache(
    cache: ScoreCache, backend: Backend, identity: str | None, prompts: Sequence[Prompt], scale: Scale, min_mass: float
) -> tuple[list[Reading], set[int]]:
    """Read `prompts`, asking `backend` only for the new ones. Also give the indices of those that were stored."""

    def as_json(reading: Reading) -> dict[str, object]:
        check_reading(reading, scale, min_mass)
        return {
            "probabilities": [float(probability) for probability in reading.probabilities],
            "mass": float(reading.mass),
            "shortened": bool(reading.shortened),
            "error_bound": float(reading.error_bound),
        }

    namespace = CacheNamespace(cache, backend, identity)
    keys = [cache_key(["reading", namespace.name, scale.tokens], prompt) for prompt in prompts]
    stored = cache.get(keys)
    hits = {index for index, key in enumerate(keys) if key in stored}
    misses = [index for index, key in enumerate(keys) if key not in stored]

    # Only a fresh reading has a cost.
    readings = [Reading((), 0.0)] * len(prompts)
    if misses:
        new_prompts = [prompts[index] for index in misses]
        fresh, added = namespace.fill([keys[index] for index in misses], backend.read, (new_prompts, scale), as_json)
        stored |= added
        for index, reading in zip(misses, fresh, strict=True):
            readings[index] = reading
    readings = [replace(reading, **stored[key]) for reading, key in zip(readings, keys, strict=True)]
    for index in hits:
        check_reading(readings[index], scale, min_mass)  # min_mass may have been raised since.
    return readings, hits


def check_length(results: Sequence[object], prompts: Sequence[object]) -> None:
    if len(results) != len(prompts):
        raise VerifierError(f"the backend gave {len(results)} results for {len(prompts)} prompts")
