import pytest

from llmv_rl.backends.served import retrying


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retrying, "FIRST_BACKOFF_SECONDS", 0.002)
