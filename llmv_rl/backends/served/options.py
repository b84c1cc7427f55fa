"""Checks on the arguments that served backends share. They import no client."""

from collections.abc import Sequence
from urllib.parse import urlsplit

from ...errors import check_count

ENGINES = ("auto", "vllm", "sglang", "llamacpp", "openai")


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


def check_limits(timeout: float, retries: int, concurrency: int | None, max_error: float) -> None:
    check_count("retries", retries, minimum=0)
    check_count("concurrency", 1 if concurrency is None else concurrency)
    if not (isinstance(timeout, int | float) and 0 < timeout < float("inf")):
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    if not (isinstance(max_error, int | float) and 0 <= max_error <= 1):
        raise ValueError(f"max_error must be from 0 to 1, not {max_error!r}")
