"""Which key goes to which address, and finding keys among options so that none is logged or stored."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

# These variables are often set for other programs, so each is sent only to its provider's own hosts, over HTTPS.
_GOOGLE_HOSTS = re.compile(r"(?:[a-z0-9-]+-)?aiplatform(?:\.[a-z0-9-]+\.rep|\.mtls)?\.googleapis\.com")
_OPENAI_HOSTS = re.compile(r"(?:[a-z0-9-]+\.)?api\.openai\.com")
_PROVIDER_HOSTS = {"OPENAI_API_KEY": _OPENAI_HOSTS, "GOOGLE_API_KEY": _GOOGLE_HOSTS, "GEMINI_API_KEY": _GOOGLE_HOSTS}
# They say which of an OpenAI account's budgets pays.
_OPENAI_ACCOUNT_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}

_NAMES_A_KEY = re.compile(r"(?:keys?|token|auth|authorization|secret|passw(?:or)?d|credentials?|cookie|jwt)$|secret")
_NAMES_NO_KEY = re.compile(
    r"(?:cache|extra|routing|idempotency|sort)keys?$|(?:[be]os|pad|unk|sep|stop|start|end|image|think)token$"
)
_LOOKS_LIKE_A_KEY = re.compile(
    r"\bBearer \S{8}|^Basic [\w+/]{12,}=*$|\b(?:sk-|hf_|gsk_|fw_|tgp_|xai-|AIza|ya29\.)[\w-]{12}"
    r"|://[^/\s]*@|[?&][\w-]*(?:key|token|sig)=|(?i:api[-_]?key) ?[:=]"
)
_VARIABLE_REFERENCE = re.compile(r"\$\{?([A-Za-z_]\w*)\}?")
_DROP = object()


def server_urls(base_url: str | Sequence[str]) -> list[str]:
    """Check one address or several, given in a list or with commas between them. A bare host gets `/v1`."""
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


def key_for(url: str, api_key: str | None, key_variables: Sequence[str]) -> str | None:
    """Choose the key for `url`: `api_key`, or else the first of `key_variables` that is set and may be sent there."""
    if api_key:
        return checked_key(api_key)
    if isinstance(key_variables, str):
        raise ValueError('key_variables must be a list of names, such as ["WRITER_API_KEY"]')
    allowed = [name for name in key_variables if name not in _PROVIDER_HOSTS or _is_host(url, _PROVIDER_HOSTS[name])]
    if key_variables and not allowed:
        raise ValueError(
            f"{key_variables[0]} is sent only to its provider's own host, over HTTPS; "
            f"put the key for {url} in a variable of another name, or pass api_key"
        )
    for name in allowed:
        if os.environ.get(name):
            return checked_key(os.environ[name])
    return None


def variables_for_a_copy(api_key: str | None, key_variables: Sequence[str]) -> list[str]:
    """Name the variables from which a pickled backend, which holds no key, may read one.

    If the backend was given its key directly, a variable that holds another key belongs to some other server.
    """
    if not api_key:
        return list(key_variables)
    names = []
    for name in key_variables:
        value = os.environ.get(name, "").strip()
        if value == api_key.strip() or (not value and name not in _PROVIDER_HOSTS):
            names.append(name)
    return names


def auth_headers(url: str, key: str | None) -> dict[str, str]:
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    if _is_host(url, _OPENAI_HOSTS):
        for header, variable in _OPENAI_ACCOUNT_HEADERS.items():
            if os.environ.get(variable):
                headers[header] = os.environ[variable]
    return headers


def is_vertex_ai(url: str) -> bool:
    return _is_host(url, _GOOGLE_HOSTS)


def _is_host(url: str, hosts: re.Pattern[str]) -> bool:
    parts = urlsplit(url)
    return parts.scheme == "https" and hosts.fullmatch(parts.netloc.lower().removesuffix(":443")) is not None


def keys_in(options: object) -> dict[str, str]:
    """Find each key that is written out in `options`, however deep, by its place, such as `extra_body.api_key`."""
    found: dict[str, str] = {}

    def note(place: str, key: str) -> None:
        if not _VARIABLE_REFERENCE.fullmatch(key):
            found[place] = key

    _map_keys(options, note)
    return found


def without_keys(options: Mapping[str, Any]) -> dict[str, Any]:
    """Give `options` as they may be stored: keys are dropped, and a `$NAME` in the place of one stays."""
    return _map_keys(options, lambda place, key: key if _VARIABLE_REFERENCE.fullmatch(key) else _DROP)


def with_keys(options: Mapping[str, Any]) -> dict[str, Any]:
    """Give `options` as they are sent: a `$NAME` in the place of a key is read from the environment."""

    def read(place: str, key: str) -> str:
        reference = _VARIABLE_REFERENCE.fullmatch(key)
        if reference is None:
            return key
        if reference[1] not in os.environ:
            raise ValueError(f"{place} names a variable that is not set")
        return os.environ[reference[1]].strip()

    return _map_keys(options, read)


def _map_keys(value: object, change: Callable[[str, str], object], place: str = "", is_secret: bool = False) -> Any:
    """Copy nested options, with `change(place, key)` in the place of each key. `_DROP` leaves the entry out."""
    if isinstance(value, Mapping):
        fields = {}
        for name, field in value.items():
            changed = _map_keys(field, change, f"{place}.{name}".lstrip("."), is_secret or _names_a_key(name))
            if changed is not _DROP:
                fields[name] = changed
        return fields
    if isinstance(value, list | tuple):
        is_secret_header = "header" in place and len(value) == 2 and _names_a_key(value[0])
        items = []
        for index, item in enumerate(value):
            changed = _map_keys(item, change, f"{place}[{index}]", is_secret or (is_secret_header and index == 1))
            if changed is not _DROP:
                items.append(changed)
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, str) and value and (is_secret or _holds_a_key(value)):
        return change(place, value)
    return value


def _names_a_key(name: object) -> bool:
    if not isinstance(name, str):
        return False
    letters = re.sub(r"[^a-z]", "", name.lower())
    return bool(_NAMES_A_KEY.search(letters)) and not _NAMES_NO_KEY.search(letters)


def _holds_a_key(text: str) -> bool:
    if text.startswith("{"):
        with suppress(ValueError):
            return bool(keys_in(json.loads(text)))
    keys_in_use = (value.strip() for name, value in os.environ.items() if name.endswith("API_KEY"))
    return bool(_LOOKS_LIKE_A_KEY.search(text)) or any(len(key) >= 12 and key in text for key in keys_in_use)
