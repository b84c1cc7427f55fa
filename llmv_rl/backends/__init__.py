"""Backends turn prompts into score-token probabilities; one module an engine."""
