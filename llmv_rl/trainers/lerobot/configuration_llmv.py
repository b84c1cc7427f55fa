"""The `--reward_model.*` flags of `lerobot-score --reward_model.type=llmv`."""

from dataclasses import dataclass

from ...errors import check_count, needs_extra
from ...verifier import VerifierConfig

with needs_extra("lerobot"):
    from lerobot.configs import RewardModelConfig


@RewardModelConfig.register_subclass("llmv")
@dataclass
class LlmvConfig(RewardModelConfig):
    # A vision model: a Hub id, a folder, or the name under which `verifier_url` serves it.
    verifier: str = "Qwen/Qwen3-VL-8B-Instruct"
    verifier_url: str | None = None
    verifier_dtype: str | None = None
    # By default one question about progress.
    criteria: str | None = None
    style: str = "plain"
    # By default the style's.
    scale: str | None = None
    # How many evenly spaced frames of an episode are scored. The others are interpolated.
    frames: int = 10
    # By default every RGB camera of the dataset.
    image_keys: list[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("frames", self.frames, minimum=2)
        self.verifier_config()

    def verifier_config(self) -> VerifierConfig:
        return VerifierConfig(
            self.verifier,
            self.criteria,
            self.style,
            self.scale,
            url=self.verifier_url,
            device=self.device,
            dtype=self.verifier_dtype,
        )
