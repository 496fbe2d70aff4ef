"""One step and whole rollouts on the test trajectories, beside standing still and free fall."""

import hashlib
from itertools import repeat
from pathlib import Path

import numpy as np
from pydantic import Field

from stagewise.core import params
from stagewise.core.console import UserError, note
from stagewise.core.scores import LOSS, Counts, Evaluation, Formula, Judging, Ratio, mean_of
from stagewise.core.splits import SPLITS, Twins
from stagewise.tasks.particles.graphs import Features, long_enough
from stagewise.tasks.particles.network import Simulator, squared_error
from stagewise.tasks.particles.plots import draw_errors, save_animation
from stagewise.tasks.particles.rollout import falling, simulated
from stagewise.tasks.particles.scene import shown
from stagewise.tasks.particles.trajectories import Array, Store, store_of

PREDICTORS = {"rollout": "model", "still": "standing still", "fall": "free fall"}
METRICS: dict[str, Ratio | Formula] = {
    "rollout_mse": mean_of("rollout_sum", "lower"),
    "one_step_mse": mean_of("one_step_sum", "lower"),
    "loss": LOSS,
    "baseline.rollout_mse": Formula(
        lambda it: float(min(it["still_sum"], it["fall_sum"]) / max(it["loss_count"], 1)), "lower"
    ),
    "baseline.still_mse": mean_of("still_sum", "lower"),
    "baseline.free_fall_mse": mean_of("fall_sum", "lower"),
}


class Evaluate(Judging):
    main: str = Field("rollout_mse", description=Judging.model_fields["main"].description)
    gravity: list[float] | None = Field(
        None,
        description="For the baseline: the acceleration per step along each axis, which is g·dt². "
        "Null takes that of the particles seen falling in train.",
    )


def twin_shares() -> Twins:
    """Find the shares of the valid and test trajectories that are in train too."""
    train, *others = ([*Store(store_of(split)).digests.values()] for split in SPLITS)
    valid, test = (float(np.isin(digests, train).mean()) for digests in others)
    return Twins(valid, test)


class ParticlesEvaluation(Evaluation):
    metrics = METRICS
    headline = ("rollout_mse", "baseline.rollout_mse", "one_step_mse")
    checksums = ("loss_count", "position_sum")

    def __init__(self, model: Simulator, features: Features, test: Store) -> None:
        self.model, self.features, self.scene, self.test = model, features, features.scene, test
        self.given = features.history + 1
        self.units = sorted(long_enough(test, features.history))
        steps = [test.steps[unit] - self.given for unit in self.units]
        self.samples, self.longest, self.chosen = sum(steps), max(steps), {}
        self.fingerprint = hashlib.sha256("".join(test.digests.values()).encode()).hexdigest()
        self.twins = twin_shares()
        gravity = params.load("evaluate", Evaluate).gravity
        self.gravity = np.array(self.scene.gravity if gravity is None else gravity)
        if len(self.gravity) != self.scene.dim:
            raise UserError(f"params.yaml: evaluate.gravity needs {self.scene.dim} numbers")
        if gravity is None:
            note(f"the baseline falls with {shown(self.gravity)} per step² (evaluate.gravity)")

    def score(self, unit: str) -> Counts:
        true, box, given = self.test[unit], self.scene.box, self.given
        free, first = self.scene.free(true.types), true.frames(0, given)
        steps = len(true.positions) - given

        def error(difference: Array) -> float:
            return float(np.square(difference[free]).mean(axis=1).sum())

        ours = simulated(self.model, self.features, true, steps)
        rollouts = zip(ours, repeat(first[-1]), falling(first, self.scene, self.gravity, steps))
        errors, one_step = np.zeros((self.longest, len(PREDICTORS))), np.zeros(3)
        windows = true.windows(given + 1)
        for step, (frames, guesses) in enumerate(zip(windows, rollouts, strict=True)):
            errors[step] = [error(box.shortest(guess - frames[-1])) for guess in guesses]
            example = self.features.example(frames, true, rng=None)
            outputs = self.model(example.graph).cpu()
            missed = (outputs - example.targets).numpy() * self.features.acceleration_scale
            size = float(np.square(frames[-1] - box.lower).sum())
            one_step += error(missed), squared_error(outputs, example)[0].item(), size
        sums = {
            **dict(zip(PREDICTORS, errors.sum(axis=0).tolist(), strict=True)),
            **dict(zip(("one_step", "loss", "position"), one_step.tolist(), strict=True)),
        }
        return {
            "loss_count": steps * int(free.sum()),
            **{f"{name}_sum": total for name, total in sums.items()},
            "errors_by_step": errors,
            "particles_by_step": free.sum() * (np.arange(self.longest) < steps),
        }

    def draw(self, totals: Counts, folder: Path) -> None:
        means = totals["errors_by_step"] / np.maximum(totals["particles_by_step"], 1)[:, None]
        draw_errors(dict(zip(PREDICTORS.values(), means.T, strict=True)), folder / "error.png")
        true = self.test[self.units[0]]
        predicted = simulated(self.model, self.features, true, len(true.positions) - self.given)
        steps = range(self.given, len(true.positions))
        save_animation(folder / "rollout.gif", true, predicted, steps, self.scene)
