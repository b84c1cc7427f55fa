"""The DSRL recipe's settings. The agent's defaults are those of DSRL's reference implementation."""

from dataclasses import dataclass
from typing import Literal

from llmv_envs.simulated_verifier import Shows
from llmv_rl.flags import nested, option
from llmv_rl.verifier import VerifierConfig

from ..runs.settings import VERIFIER_MAY_CHANGE, RecipeSettings

STAND_IN = "stand-in"
SIMULATED = "simulated"
# The names of --verifier that load no model, and what each one's gauge shows.
GAUGES: dict[str, Shows] = {SIMULATED: "progress", "elapsed-time": "time", "constant": "constant"}


@dataclass(frozen=True)
class Settings(RecipeSettings):
    """DSRL-SAC on a LIBERO task, with a vision model's progress added to the sparse reward.

    --verifier names a vision model, 'simulated' for true progress, or the placebos 'elapsed-time' and 'constant'.
    """

    RECIPE = "dsrl_libero"
    MAY_CHANGE = (
        *("max_steps", "assets", "device", "verifier_device", "on_error", "max_pending", "min_mass"),
        *("save_every", "video_stride", "save_rollouts", "wandb", "eval_batch_size", "give_up_after"),
        *VERIFIER_MAY_CHANGE,
    )
    INCIDENTAL = ("eval_every",)

    max_steps: int = option(1_500_000, "simulator steps to train for, rounded up to a whole episode", minimum=0)
    device: str = option("cuda", "where the agent and the base policy run")
    task: int = option(58, "a task of the suite, from 0")
    weight: float = option(1.0, "the paper's lambda; 0 is the sparse baseline and loads no verifier", minimum=0)
    save_rollouts: bool = option(False, "keep every evaluation episode in rollouts.jsonl, for llmv audit")
    wandb: bool = option(False, "also log to Weights & Biases")

    suite: str = option("libero_90", "a LIBERO suite", section="the simulator")
    assets: str | None = option(None, "the folder of LIBERO's meshes; by default LIBERO_ASSETS, or the Hub's")
    episode_steps: int = option(400, "simulator steps before an episode times out", minimum=1)
    linear_textures: bool = option(False, "draw textures as in pi-zero's training data, before MuJoCo 3.3.3")

    policy: str = option(
        "lerobot/pi0_libero_finetuned",
        f"a lerobot checkpoint of pi-zero, pi0.5 or SmolVLA, or '{STAND_IN}'",
        section="the base policy",
    )
    chunk: int = option(20, "actions executed for each query of the policy", minimum=1)
    steering: Literal["repeated", "independent"] = option(
        "repeated", "the agent picks one noise vector for the policy's whole horizon, or one for each of its steps"
    )
    stand_in_demonstrations: int = option(40, "scripted episodes that the stand-in is cloned from", minimum=1)
    stand_in_updates: int = option(6000, "gradient steps of cloning", minimum=1)
    stand_in_shortfall: float = option(0.14, "how far short of the container the script lets go, in metres")
    stand_in_spread: float = option(0.07, "the standard deviation of that distance", minimum=0)
    stand_in_too_high: float = option(0.0, "how far above its neck the script grips the bottle; 0.03 m misses")

    frames: int = option(10, "frames scored in each episode", minimum=2, section="the reward")
    shaping: Literal["additive", "potential", "absorbing"] = option(
        "absorbing", "how progress is paid; the paper's form is additive"
    )
    guard: bool = option(True, "weight an absorbing bonus by trust in the verifier, and fade it when its work is done")
    successful_only: bool | None = option(None, "shape only successes; the default for additive shaping")
    on_error: Literal["raise", "skip"] = option("raise", "when scoring fails: save and stop, or count it and go on")
    max_pending: int = option(0, "episodes that may wait for a background scorer; 0 is reproducible", minimum=0)
    token_budget: int | None = option(None, "save and stop when the verifier has read and written this many", minimum=1)

    verifier: VerifierConfig = nested(VerifierConfig("Qwen/Qwen3-VL-8B-Instruct", retries=40), omit=["view"])

    simulated_noise: float = option(
        0.085,
        "the standard deviation of their errors; 0.085 gives a VOC of 0.966",
        minimum=0,
        section="simulated verifiers",
    )
    simulated_correlation: float = option(0.0, "of their errors, from one scored frame to the next", minimum=0)
    simulated_time_bias: float = option(0.0, "the share of the simulated score that is elapsed time", minimum=0)

    observe: Literal["pixels", "objects"] = option(
        "pixels", "what the agent sees beside the robot's state", section="the agent"
    )
    discount: float = option(0.999, "the discount of one simulator step", minimum=0)
    warm_up: int = option(500, "transitions of Gaussian noise before the first update", minimum=0)
    updates_per_transition: int = option(20, "gradient steps for each transition, after its episode", minimum=1)
    batch_size: int = option(256, "transitions in a gradient step", minimum=1)
    buffer_size: int = option(100_000, "transitions kept", minimum=1)
    critics: int = option(10, "critics, which are averaged", minimum=1)
    actor_learning_rate: float = option(1e-4, "the actor's learning rate", minimum=0)
    critic_learning_rate: float = option(3e-4, "the critics' and the temperature's learning rate", minimum=0)
    tau: float = option(0.005, "how fast the target critics follow", minimum=0)
    temperature: float = option(1.0, "the first weight of the entropy bonus", minimum=1e-8)

    eval_every: int = option(25_000, "simulator steps between evaluations", minimum=1, section="evaluating and saving")
    eval_episodes: int = option(50, "how many of LIBERO's fixed initial states each evaluation uses", minimum=1)
    eval_batch_size: int = option(1, "episodes evaluated side by side, each in a simulator of its own", minimum=1)
    give_up_after: int | None = option(None, "stop if none of this many first episodes succeeds", minimum=1)
    save_every: int = option(10_000, "simulator steps between checkpoints", minimum=1)
    video_stride: int = option(2, "simulator steps between the frames of a video; 0 for no videos", minimum=0)

    def __post_init__(self) -> None:
        if max(self.discount, self.tau) > 1:
            raise ValueError(f"--discount and --tau must be at most 1, not {self.discount} and {self.tau}")
        if self.simulated_correlation >= 1 or self.simulated_time_bias > 1:
            raise ValueError("--simulated-correlation must be under 1, and --simulated-time-bias at most 1")
        if self.shaping == "absorbing" and (self.successful_only or self.discount == 1):
            raise ValueError(
                "--shaping absorbing takes no --successful-only and no --discount 1; add --shaping additive"
            )

    @property
    def gamma(self) -> float:
        """The discount of one query."""
        return self.discount**self.chunk

    @property
    def gpu_index(self) -> int:
        """CUDA's number for the GPU of `device`, which also draws."""
        index = self.device.partition(":")[2]
        return int(index) if index.isdigit() else 0

    @property
    def has_model(self) -> bool:
        return self.verifier.model not in GAUGES

    @property
    def policy_name(self) -> str:
        return "stand-in policy" if self.policy == STAND_IN else "base policy"
