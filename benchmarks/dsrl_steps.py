"""Three episodes of DSRL's `gpu` preset with a random pi-zero and a random Qwen3-VL. Prints their figures as JSON."""

import argparse
import json
from pathlib import Path

import pytest
import torch
from qwen import TEXT_SHAPES, qwen_config, qwen_processor, random_model
from scoring import peak_memory

from llmv_envs.libero.installation import MESH_FIX, local_assets
from llmv_recipes import dsrl_libero
from support.tiny_policies import save_policy, shrink_gemma

EPISODES = 3
EPISODE_STEPS = {"8b": 200, "toy": 20}
SIZES = {
    "8b": ["--eval-episodes=10"],
    "toy": ["--eval-episodes=1", "--batch-size=8", "--buffer-size=50", "--updates-per-transition=1"],
}


def save_random_models(folder: Path, shapes: str, device: str) -> None:
    with torch.device(device):
        save_policy(folder / "policy", "pi0")
    random_model(qwen_config(shapes, vision=True), device, torch.bfloat16).save_pretrained(folder / "judge")
    qwen_processor().save_pretrained(folder / "judge")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--shapes", choices=TEXT_SHAPES, required=True)
    parser.add_argument("--folder", type=Path, required=True, help="for the run and the models, 32 GB at 8b")
    args, recipe_flags = parser.parse_known_args()
    if local_assets() is None:
        print(json.dumps({"status": "skipped", "reason": f"LIBERO's meshes are missing: {MESH_FIX}"}))
        return
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if args.shapes == "toy":
        shrink_gemma(pytest.MonkeyPatch())
    save_random_models(args.folder, args.shapes, device)
    torch.cuda.empty_cache()

    run = args.folder / "run"
    places = [f"--policy={args.folder / 'policy'}", f"--verifier={args.folder / 'judge'}", f"--output-dir={run}"]
    steps = EPISODE_STEPS[args.shapes]
    short = [f"--max-steps={EPISODES * steps}", f"--episode-steps={steps}", "--warm-up=1", "--video-stride=0"]
    flags = ["--preset=gpu", f"--device={device}", "--min-mass=0", *places, *short, *SIZES[args.shapes]]
    if status := dsrl_libero.main([*flags, *recipe_flags]):
        raise SystemExit(status)

    summary = json.loads((run / "summary.json").read_text())
    if summary["scored_episodes"] != EPISODES:
        raise SystemExit(f"{summary['scored_episodes']} of {EPISODES} episodes were scored")
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    seconds = [{name: value for name, value in row.items() if name.endswith("seconds")} for row in rows]
    print(json.dumps({"episode_steps": steps, "seconds": seconds, "peak_gigabytes": peak_memory(device) / 1e9}))


if __name__ == "__main__":
    main()
