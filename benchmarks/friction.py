"""An inverse problem: finding the friction of sand from its run-out, by gradient descent.

    python -m benchmarks.friction PROJECT

PROJECT is a particles project that has been trained on the synthetic sand.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import stagewise
from stagewise.tasks.particles.simulate import Sand, Simulate

GUESS = 0.58  # the tangent of 30°, the middle of the sand's angles


def collapse(friction: float) -> Tensor:
    """Simulate a column that stands on the floor, in the middle of the box."""
    settings, lattice = Simulate.model_validate({}), np.indices([9, 10]).reshape(2, -1).T
    offsets = np.random.default_rng(0).uniform(0.35, 0.65, lattice.shape)
    frames = [np.array([0.36, 0]) + (lattice + offsets) * 0.5 / settings.cells]
    sand = Sand(frames[0], np.zeros_like(frames[0]), friction, settings.cells)
    while len(frames) < settings.steps:
        sand.advance(settings.interval)
        frames.append(sand.position)
    return torch.from_numpy(np.array(frames))


def run_out(frame: Tensor) -> Tensor:
    """Measure how far a heap has spread from its centre."""
    return frame[:, 0].std()


def recovered(model: stagewise.Model, frames: Tensor) -> float:
    friction = torch.tensor(GUESS, requires_grad=True)
    optimizer = torch.optim.Rprop([friction], lr=0.05)
    for _ in range(10):
        optimizer.zero_grad()
        rollout = model.predict(frames[:6], material=friction, steps=len(frames) - 6)
        (run_out(rollout[-1]) - run_out(frames[-1])).square().backward()
        optimizer.step()
    return friction.item()


def main(project: str) -> None:
    model = stagewise.load(Path(project, "models/model.pt"))
    for angle in (22, 26, 30, 34, 38):
        found = recovered(model, collapse(np.tan(np.radians(angle))))
        print(f"{angle}° is found as {np.degrees(np.arctan(found)):.1f}°")


if __name__ == "__main__":
    main(*sys.argv[1:])
