"""Keeps a run folder as the recipes do. The releases beside this file swept it, and reported on its runs."""

import json
import sys
from pathlib import Path

flags = dict(word[2:].split("=", 1) for word in sys.argv[1:])
folder, seed, weight = Path(flags["output_dir"]), int(flags["seed"]), float(flags["weight"])
config = {"format_version": 1, "recipe": "toy", "seed": seed, "settings": {"seed": seed, "weight": weight}}
rows = [{"step": step, "eval/success": step * (1 + weight) / (5 + seed), "train/seconds": 1.0} for step in (1, 2)]
(folder / "config.json").write_text(json.dumps(config))
(folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
(folder / "summary.json").write_text(json.dumps({"steps": 2}))
