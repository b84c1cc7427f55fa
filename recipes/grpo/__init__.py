"""The parts of `grpo_math.py`."""
