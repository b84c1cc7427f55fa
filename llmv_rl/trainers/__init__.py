"""Adapters from `RewardModel` to particular trainers."""
