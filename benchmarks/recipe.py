"""Training time to an X-point F1 of 0.90: the default recipe against reconClassifier's.

Each trains from nothing for ever more steps, with its schedule laid out over them, and is scored
on whole clean validation frames at its best threshold.
"""

import contextlib
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

import numpy as np

from benchmarks.measuring import change, default_project, scratch
from stages import console
from stages.engine.distributed.precision import inferring
from stages.engine.distributed.runtime import choose_devices
from stages.engine.distributed.world import World
from stages.engine.training.fit import fit
from stages.engine.training.job import load_job
from stages.engine.training.memory import keep_freed_memory
from stages.xpoint.dataset.labelled import LabelledSplit
from stages.xpoint.model.detect import detect
from stages.xpoint.model.matching import RADIUS, f1, tally_by_threshold
from stages.xpoint.model.unet import UNet

GOAL = 0.9
FRAMES = 12
FIRST, GROWTH = 10, 1.15  # of the number of steps
PATIENCE = 25  # the baseline may take this many times as long as the default
RECON_CLASSIFIER = {
    "model.width": 32,
    "model.depth": 5,
    "model.target": "mask",
    "model.mask_size": 9,
    "model.denoising": 0,
    "model.winding": False,
    "train.lr": 0.001,
    "amp.dtype": "float32",
}


def attempt(root: Path, steps: int) -> tuple[float, float]:
    """The seconds of training, and the F1."""
    change(root, {"train.max_steps": steps, "train.trainer_kwargs": {"limit_val_batches": 1}})
    with contextlib.chdir(root):
        job = load_job()
        world = World(choose_devices(job.runtime)[:1])
        fitted, tallies = fit(job, world), []
        model = fitted.model
        assert isinstance(model, UNet)
        with inferring(model, job.dtype, world.device):
            for case in islice(LabelledSplit("valid").frames(), FRAMES):
                grid = case.frame.grid
                found = detect(model, case.frame.bx, case.frame.by, grid)
                tallies.append(
                    tally_by_threshold(found.candidates, found.scores, case.points, grid, RADIUS)
                )
    return fitted.record.seconds, float(f1(np.sum(tallies, axis=0)).max())


def attempts(root: Path, name: str) -> Iterator[tuple[float, float]]:
    for steps in (round(FIRST * GROWTH**rung) for rung in count()):
        seconds, score = attempt(root, steps)
        print(f"{name}: F1 {score:.3f} after {steps} steps, {seconds:.1f} s", flush=True)
        yield seconds, score


def main() -> None:
    console.quiet = True
    keep_freed_memory()
    with scratch() as folder:
        root = default_project(folder / "project", "xpoint")
        attempt(root, 5)  # so that neither pays for the first use of a kernel
        ours = next(seconds for seconds, score in attempts(root, "default") if score >= GOAL)
        change(root, RECON_CLASSIFIER)
        attempt(root, 2)
        short_of_it = 0.0
        for seconds, score in attempts(root, "reconClassifier's"):
            short_of_it = seconds if score < GOAL else short_of_it
            if score >= GOAL or seconds > PATIENCE * ours:
                break
    reached = f", and at most {seconds / ours:.1f}" if score >= GOAL else ""
    print(f"the default gets there at least {short_of_it / ours:.1f} times sooner{reached}")


if __name__ == "__main__":
    main()
