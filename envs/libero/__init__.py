"""LIBERO tasks, and frozen flow policies that an agent steers through their input noise."""

from .environment import LiberoEnv
from .installation import SetupError
from .noise_space import FlowPolicy, NoiseSpace, Scene

__all__ = ["FlowPolicy", "LiberoEnv", "NoiseSpace", "Scene", "SetupError"]
