"""Draws frames with several renderers while the same process keeps the GPU busy, as the DSRL recipe does.

Some drivers abort or hang in that, which no exception shows, so scripts/check-gpu runs it as a process of its own.
It needs no meshes. Prints its figures as JSON.
"""

import json
import time

import torch

from llmv_envs.libero.gl import renderer_name

SCENE = """<mujoco><worldbody>
  <light pos="0 0 2"/><camera name="front" pos="0 -1 0" xyaxes="1 0 0 0 0 1"/>
  <body><freejoint/><geom type="box" size=".2 .2 .2" rgba="1 0 0 1" group="1"/></body>
</worldbody></mujoco>"""
# DSRL's gpu preset evaluates ten episodes side by side, each with a renderer of its own.
SIZES = {"cuda": (10, 50, 4096), "cpu": (2, 2, 64)}  # Renderers, frames of each, and the width of the matrix.


def main() -> None:
    renderer = renderer_name()  # This chooses the GL binding, which must come before MuJoCo is imported.
    import mujoco

    from llmv_envs.libero.cameras import Cameras, take_snapshot

    device = "cuda" if torch.cuda.is_available() else "cpu"
    renderers, frames, width = SIZES[device]
    model = mujoco.MjModel.from_xml_string(SCENE)
    snapshot = take_snapshot(model, mujoco.MjData(model))
    cameras = [Cameras(model, 256) for _ in range(renderers)]
    matrix = torch.randn(width, width, device=device)
    started = time.perf_counter()
    for camera in cameras * frames:
        busy = matrix @ matrix  # On a GPU, this is still running while the pixels are read.
        red, green, _ = camera.draw("front", snapshot)[128, 128]
        if red <= green or not busy.isfinite().all():
            raise SystemExit("a frame or a matrix product came out wrong")
    seconds = time.perf_counter() - started
    print(json.dumps({"renderer": renderer, "frames": renderers * frames, "seconds": round(seconds, 2)}))


if __name__ == "__main__":
    main()
