"""Finding out whether a verifier is worth training on: `audit(verifier, read_tasks(path))`."""

from ..errors import needs_extra

with needs_extra("cli"):
    from .auditing import audit
    from .tasks import read_tasks

__all__ = ["audit", "read_tasks"]
