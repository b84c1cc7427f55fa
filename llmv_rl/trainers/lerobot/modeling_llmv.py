"""The verifier as one of lerobot's reward models."""

from lerobot.rewards.pretrained import PreTrainedRewardModel

from .configuration_llmv import LlmvConfig


class LlmvRewardModel(PreTrainedRewardModel):
    config_class = LlmvConfig
    name = "llmv"

    def __init__(self, config: LlmvConfig) -> None:
        super().__init__(config)
        self.verifier = config.verifier_config().load()
        self.verifier.check_frames()
