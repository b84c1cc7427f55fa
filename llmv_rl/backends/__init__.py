"""Prompts become probabilities over the scale: `local` in this process, and `served` over HTTP."""

from .base import Backend, Prompt, PromptRefused, Reading, Refused
from .check import check_backend

__all__ = ["Backend", "Prompt", "PromptRefused", "Reading", "Refused", "check_backend"]
