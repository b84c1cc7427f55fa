"""An episode's video, with the verifier's progress curve drawn beside it."""

from collections.abc import Sequence
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

SIDE, DPI = 320, 80


def write_video(
    path: Path, steps: Sequence[int], frames: Sequence[np.ndarray], progress: np.ndarray | None, title: str, fps: float
) -> None:
    """`frames` and `progress` have one entry for each of `steps`."""
    figure = Figure(figsize=(SIDE / DPI, SIDE / DPI), dpi=DPI)
    canvas = FigureCanvasAgg(figure)
    axes = figure.add_axes((0.16, 0.13, 0.78, 0.79))
    axes.set(xlim=(0, steps[-1]), ylim=(0, 1), xlabel="environment step", ylabel="verifier's progress")
    axes.set_title(title, fontsize=10)
    if progress is None:
        axes.text(0.5, 0.5, "not scored", ha="center", transform=axes.transAxes)
    else:
        axes.plot(steps, progress, clip_on=False)
    now = axes.axvline(0, color="gray")

    pictures = []
    for step, frame in zip(steps, frames, strict=True):
        now.set_xdata([step, step])
        canvas.draw()
        plot = np.asarray(canvas.buffer_rgba())[..., :3]
        pictures.append(np.hstack([np.asarray(Image.fromarray(frame).resize((SIDE, SIDE))), plot]))
    path.parent.mkdir(exist_ok=True)
    imageio.mimwrite(path, pictures, fps=fps)
