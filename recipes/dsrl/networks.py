"""DSRL's encoder and critics, and the image augmentation it trains them with."""

from itertools import pairwise
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.sac.policies import SACPolicy
from torch import nn

CHANNELS, IMAGE_FEATURES = 32, 50
CROP_PADDING = 4
JITTER = 0.1


class Encoder(BaseFeaturesExtractor):
    """Four convolutions turn `pixels`, if there are any, into 50 features. Vectors pass through."""

    def __init__(self, observation_space: gym.spaces.Dict) -> None:
        shapes: dict[str, Any] = {name: space.shape for name, space in observation_space.items()}
        image = shapes.pop("pixels", None)
        super().__init__(observation_space, sum(size for (size,) in shapes.values()) + IMAGE_FEATURES * bool(image))
        self.parts = nn.ModuleDict({name: nn.Identity() for name in shapes})
        if image:
            layers: list[nn.Module] = [nn.Conv2d(image[0], CHANNELS, 3, stride=2), nn.ReLU()]
            for _ in range(3):
                layers += [nn.Conv2d(CHANNELS, CHANNELS, 3), nn.ReLU()]
            flat = nn.Sequential(*layers)(torch.zeros(image)).numel()
            head = [nn.Flatten(), nn.Linear(flat, IMAGE_FEATURES), nn.LayerNorm(IMAGE_FEATURES), nn.Tanh()]
            self.parts["pixels"] = nn.Sequential(*layers, *head)

    def forward(self, observations: dict[str, torch.Tensor]) -> torch.Tensor:
        return torch.cat([part(observations[name]) for name, part in self.parts.items()], dim=1)


class CriticEnsemble(BaseModel):
    """`count` MLPs with layer normalisation over one encoder, run as one batched product a layer."""

    features_extractor: Encoder

    def __init__(
        self, observation_space: gym.spaces.Dict, action_space: gym.spaces.Box, widths: list[int], count: int
    ) -> None:
        encoder = Encoder(observation_space)
        super().__init__(observation_space, action_space, features_extractor=encoder)
        self.count = count
        sizes = list(pairwise([encoder.features_dim + action_space.shape[0], *widths, 1]))
        self.weights = nn.ParameterList(torch.empty(count, n, m).uniform_(-1, 1) / n**0.5 for n, m in sizes)
        self.biases = nn.ParameterList(torch.zeros(count, 1, m) for _, m in sizes)

    def encode(self, observations: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.extract_features(observations, self.features_extractor)

    def forward(self, features: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """Values [count, batch, 1]."""
        hidden = torch.cat([features, actions], dim=1).expand(self.count, -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if layer:
                hidden = nn.functional.layer_norm(hidden, hidden.shape[-1:]).relu()
            hidden = torch.baddbmm(bias, hidden, weight)
        return hidden


class DsrlPolicy(SACPolicy):
    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        assert isinstance(self.observation_space, gym.spaces.Dict) and isinstance(self.action_space, gym.spaces.Box)
        sizes: dict[str, Any] = self.critic_kwargs
        critic = CriticEnsemble(self.observation_space, self.action_space, sizes["net_arch"], sizes["n_critics"])
        return critic.to(self.device)


def augment(observations: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Shifts each image by up to 4 px and jitters its brightness, contrast and saturation."""
    if "pixels" not in observations:
        return observations
    pixels = observations["pixels"].float()
    count, _, height, width = pixels.shape
    device = pixels.device

    top, left = torch.randint(-CROP_PADDING, CROP_PADDING + 1, (2, count, 1), device=device)
    rows = (top + torch.arange(height, device=device)).clamp(0, height - 1)
    columns = (left + torch.arange(width, device=device)).clamp(0, width - 1)
    pixels = pixels.gather(2, rows[:, None, :, None].expand_as(pixels))
    pixels = pixels.gather(3, columns[:, None, None, :].expand_as(pixels))

    brightness, contrast, saturation = torch.empty(3, count, 1, 1, 1, device=device).uniform_(1 - JITTER, 1 + JITTER)
    pixels = pixels * brightness
    pixels = torch.lerp(pixels.mean((1, 2, 3), keepdim=True), pixels, contrast)
    pixels = torch.lerp(pixels.mean(1, keepdim=True), pixels, saturation)
    return {**observations, "pixels": pixels.clamp(0, 255)}
