"""Draws docs/figures/reviews.png: every stored seed of the study with a real judge, up to where it stopped."""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from llmv_envs.reviews.flags import TARGET
from llmv_recipes.runs.curves import read_runs

RESULTS = Path(__file__).parent / "results" / "grpo_real_judge.zip"
ARMS = {"placebo": ("a random judge", "0.7"), "sparse": ("no judge", "C0"), "real-judge": ("SmolLM2-360M", "C1")}

figure = Figure(figsize=(8, 3.2), layout="constrained")
axes = figure.subplots()
stored = read_runs([RESULTS], None, [])
for arm, (judge, colour) in ARMS.items():
    runs = [run for run in stored if run.folder.name.startswith(f"{arm}-seed")]
    lines = [axes.plot(run.samples, run.values, color=colour, linewidth=1.2, alpha=0.8)[0] for run in runs]
    lines[0].set_label(f"With {judge} ({len(runs)} seeds)")
axes.axhline(TARGET, color="black", linestyle=":", linewidth=1, label="A run stops once it is past this line")
axes.set(xlabel="completions sampled, on a log scale", ylabel="held-out accuracy", xscale="log", xlim=(128, None))
figure.legend(loc="outside upper center", ncols=2, frameon=False)
figure.savefig(sys.argv[1], dpi=110)
