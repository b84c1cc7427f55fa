"""The parts of recipes/dsrl_libero.py."""
