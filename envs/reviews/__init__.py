"""A toy task of several steps, on which a run of GRPO takes seconds. See docs/evidence.md."""
