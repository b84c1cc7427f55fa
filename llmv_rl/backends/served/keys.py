"""Finding keys among a backend's options, however deep, so that none is logged or stored."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

_NAMES_A_KEY = re.compile(r"(?:keys?|token|auth|authorization|secret|passw(?:or)?d|credentials?|cookie|jwt)$|secret")
_NAMES_NO_KEY = re.compile(
    r"(?:cache|extra|routing|idempotency|sort)keys?$|(?:[be]os|pad|unk|sep|stop|start|end|image|think)token$"
)
_LOOKS_LIKE_A_KEY = re.compile(
    r"\bBearer \S{8}|^Basic [\w+/]{12,}=*$|\b(?:sk-|hf_|gsk_|fw_|tgp_|xai-|AIza|ya29\.)[\w-]{12}"
    r"|://[^/\s]*@|[?&][\w-]*(?:key|token|sig)=|(?i:api[-_]?key) ?[:=]"
)
_REFERENCE = re.compile(r"\$\{?([A-Za-z_]\w*)\}?")
_DROP = object()


def server_urls(base_url: str | Sequence[str]) -> list[str]:
    """One address or several, in a list or with commas between them. A bare host gets `/v1`."""
    given = base_url.split(",") if isinstance(base_url, str) else list(base_url)
    urls = [checked_url(str(url)) for url in given if str(url).strip()]
    if not urls:
        raise ValueError("a server's address is missing; give one such as http://127.0.0.1:8000/v1")
    return list(dict.fromkeys(url if urlsplit(url).path else f"{url}/v1" for url in urls))


def checked_url(url: str) -> str:
    # Addresses are logged and saved, so the message does not quote one that may hold a key.
    if "@" in url or "?" in url:
        raise ValueError("a server's address may hold no password or query; give its key in LLMV_API_KEY")
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("a server's address must be like http://127.0.0.1:8000/v1")
    return url.strip().rstrip("/")


def checked_key(key: str | None) -> str | None:
    # The HTTP library would quote a key that it cannot send.
    key = (key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ValueError("the API key holds a line break or another character that no key has")
    return key or None


def keys_in(options: Any) -> dict[str, str]:
    """Each key that is written out, by its place, such as `extra_body.api_key`."""
    found: dict[str, str] = {}
    _changed(options, lambda place, key: key if _REFERENCE.fullmatch(key) else found.setdefault(place, key))
    return found


def without_keys(options: Any) -> Any:
    """What may be stored. A `$NAME` in the place of a key stays."""
    return _changed(options, lambda _, key: key if _REFERENCE.fullmatch(key) else _DROP)


def with_keys(options: Any) -> Any:
    """What is sent: a `$NAME` in the place of a key is read from the environment."""

    def read(place: str, key: str) -> str:
        if not (named := _REFERENCE.fullmatch(key)):
            return key
        if named[1] not in os.environ:
            raise ValueError(f"{place} names a variable that is not set")
        return os.environ[named[1]].strip()

    return _changed(options, read)


def _changed(value: Any, change: Callable[[str, str], Any], place: str = "", secret: bool = False) -> Any:
    if isinstance(value, Mapping):
        fields = {
            name: _changed(each, change, f"{place}.{name}".lstrip("."), secret or _names_a_key(name))
            for name, each in value.items()
        }
        return {name: each for name, each in fields.items() if each is not _DROP}
    if isinstance(value, list | tuple):
        is_header = len(value) == 2 and isinstance(value[0], str) and "header" in place and _names_a_key(value[0])
        items = [_changed(v, change, f"{place}[{n}]", secret or (is_header and n == 1)) for n, v in enumerate(value)]
        return (tuple if isinstance(value, tuple) else list)(each for each in items if each is not _DROP)
    if isinstance(value, str) and value and (secret or _holds_a_key(value)):
        return change(place, value)
    return value


def _names_a_key(name: object) -> bool:
    letters = re.sub(r"[^a-z]", "", str(name).lower())
    return bool(_NAMES_A_KEY.search(letters)) and not _NAMES_NO_KEY.search(letters)


def _holds_a_key(text: str) -> bool:
    if text.startswith("{"):
        with suppress(ValueError):
            return bool(keys_in(json.loads(text)))
    in_use = (value.strip() for name, value in os.environ.items() if name.endswith("API_KEY"))
    return bool(_LOOKS_LIKE_A_KEY.search(text)) or any(len(key) >= 12 and key in text for key in in_use)
