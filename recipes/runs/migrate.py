"""Brings the `config.json` of an older run to today's format, with the settings that keep its reward as it was.

A stored setting never changes its meaning within a format. So when a recipe gains a setting, or when what a `None`
stands for changes, say here how the runs before that were trained.
"""

from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 2

Values = dict[str, Any]

# The settings that a run of format 1 may lack, each with the value that it ran as.
_ADDED_TO_BOTH = {"style": "paper", "analysis": "separate", "analyst_options": None}
_ADDED: dict[str, Values] = {
    "grpo_math": _ADDED_TO_BOTH
    | dict.fromkeys(["problem_column", "answer_column", "criteria_column", "evidence_column"])
    | dict.fromkeys(["reward", "tools", "environment", "stop_at", "view", "budget"])
    | {"guard": False, "provisional_trust": 0.5, "placebo": False, "eval_temperature": 0.0}
    | {"kl_weight": 0.0, "mask_cut_off": False, "overlong_penalty": 0.0, "overlong_share": 0.2, "unsolved_in": None}
    | {"referee": None, "referee_url": None, "referee_share": 0.1},
    "dsrl_libero": _ADDED_TO_BOTH
    | {"min_mass": 1e-3, "max_frames": 32, "linear_textures": False, "steering": "repeated"}
    | {"simulated_noise": 0.085, "simulated_correlation": 0.0, "simulated_time_bias": 0.0, "stand_in_too_high": 0.0}
    | {"guard": False, "eval_batch_size": 1, "give_up_after": None},
}

# The first runs did not store their preset's values. These are the ones that are different today.
_FIRST_TOURNAMENT = {"mode": "tournament", "schedule": "pivot", "pivots": 2, "aggregation": "least_squares"}
_FIRST_GRPO = _FIRST_TOURNAMENT | {"criteria": "math", "scale": "letters"}
_FIRST_GENERATION = {
    "thinking": True,
    "max_new_tokens": 512,
    "use_vllm": False,
    "vllm_memory": 0.35,
    "micro_batch_size": 8,
}
_FIRST_DSRL = {"criteria": "robot", "scale": "letters", "shaping": "additive"}
_FIRST_PRESETS: dict[tuple[str, str], Values] = {
    ("grpo_math", "smoke"): _FIRST_GRPO | {"criteria": "answer", "pivots": 1},
    ("grpo_math", "cpu"): _FIRST_GRPO | {"mode": "outcome", "criteria": "short_answer", "scale": "yes_no"},
    ("grpo_math", "gpu"): _FIRST_GRPO | _FIRST_GENERATION,
    ("grpo_math", "paper"): _FIRST_GRPO | {"aggregation": "wins", "verifier": "gemini-2.5-flash", "verifier_url": None},
    ("dsrl_libero", "smoke"): _FIRST_DSRL | {"successful_only": False, "video_stride": 0},
    ("dsrl_libero", "cpu"): _FIRST_DSRL,
    ("dsrl_libero", "gpu"): _FIRST_DSRL | {"eval_every": 25_000},
    ("dsrl_libero", "paper"): _FIRST_DSRL,
}
# Nor did they store which settings do not tell a report's arms apart.
_FIRST_INCIDENTAL = [
    *("seed", "output_dir", "max_steps", "eval_every", "eval_batch_size", "save_every", "save_rollouts", "show_steps"),
    *("device", "threads", "micro_batch_size", "gradient_checkpointing", "vllm_memory", "assets", "video_stride"),
    *("verifier_url", "verifier_device", "analyst_url", "backend_options", "retries", "score_cache", "token_budget"),
    *("min_mass", "on_error", "max_pending", "wandb"),
]


def migrate(config: Mapping[str, Any]) -> Values:
    """Return a stored `config.json` in today's format. The file itself changes only when its run is resumed.

    The result has `settings`, complete for a recipe's run; `defaults`, the values that lay under the run's flags;
    `incidental`, the names of the settings that do not tell arms apart; and `file_digests`.
    """
    version = config.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(f"it was written by a newer llmv-rl (format {version})")
    if not isinstance(version, int) or not isinstance(config.get("settings"), dict):
        raise ValueError("it is no run: its config.json has no valid format_version or settings")
    migrated = _from_format_1(config) if version == 1 else dict(config)
    return {"defaults": {}, "incidental": [], "file_digests": {}} | migrated


def _from_format_1(config: Mapping[str, Any]) -> Values:
    recipe = str(config.get("recipe"))
    added = _ADDED.get(recipe, {})
    settings = config["settings"] | {name: value for name, value in added.items() if name not in config["settings"]}
    if config.get("preset_values") is None:
        defaults = added | _FIRST_PRESETS.get((recipe, str(settings.get("preset"))), {})
    else:
        defaults = added | config.get("defaults", {}) | config["preset_values"]
    changed = {name for name in defaults if settings.get(name, defaults[name]) != defaults[name]}
    defaults |= _side_effects(changed, settings)

    for values in (settings, defaults):
        # The plain style showed the judge the thinking too.
        if recipe == "grpo_math" and settings["style"] == "plain" and values["view"] is None:
            values["view"] = "whole"
        # A column of rubrics was used only if it was named.
        if settings.get("reward") and not values.get("criteria_column"):
            values["criteria_column"] = "none"
        # An empty flag, as in --verifier-url '', is now None.
        values.update({name: None for name, value in values.items() if value == "" and name != "instruction"})

    migrated = {name: value for name, value in config.items() if name != "preset_values"}
    incidental = config.get("incidental") or _FIRST_INCIDENTAL
    return migrated | {"format_version": 2, "settings": settings, "defaults": defaults, "incidental": incidental}


def _side_effects(changed: set[str], settings: Values) -> Values:
    """What the flags in `changed` also set in format 1. The same command has to go on meaning the same run."""
    effects: Values = {}
    if "style" in changed:
        effects["scale"] = "letters" if settings["style"] == "paper" else "yes_no"
    if settings.get("reward"):
        effects |= {"instruction": "", "format_weight": 0.0, "criteria": "answer", "use_reference": False}
    if settings.get("reward") == "none":
        effects |= {"correct_weight": 0.0, "beta": 1.0, "guard": False}
    weights = changed & {"correct_weight", "format_weight", "beta", "standardize"}
    if any(settings[name] != effects.get(name) for name in weights):
        effects["guard"] = False
    if changed & {"pivots", "aggregation"}:
        effects["schedule"] = "pivot"
    if changed & {"style", "criteria", "verifier", "use_reference", "mode", "reward"} and "view" in settings:
        effects["view"] = None
    if "successful_only" in changed or settings.get("discount") == 1:
        effects["shaping"] = "additive"
    return effects
