"""One step and whole rollouts on the test trajectories, beside standing still and free fall."""

import hashlib
from collections.abc import Iterable
from itertools import repeat
from pathlib import Path

import numpy as np
from pydantic import Field
from torch import nn

from stagewise.core import params
from stagewise.core.console import UserError, counted, note
from stagewise.core.scores import (
    LOSS,
    Counts,
    Evaluation,
    Formula,
    Judging,
    Ratio,
    SampleRow,
    mean_of,
    tolerance_field,
)
from stagewise.core.splits import SPLITS, Twins
from stagewise.tasks.particles.box import Array, format_vector
from stagewise.tasks.particles.drawing import draw_errors, save_animation
from stagewise.tasks.particles.model import Features, long_enough, squared_error
from stagewise.tasks.particles.rollout import free_fall, model_rollout
from stagewise.tasks.particles.scene import Scene
from stagewise.tasks.particles.trajectories import Store, Trajectory, store_path

TOLERANCE = 0.25  # as a rollout squares its errors, and another seed alone can double them
PREDICTORS = {"rollout": "model", "still": "standing still", "fall": "free fall"}


def _better_baseline(counts: Counts) -> float:
    return float(min(counts["still_sum"], counts["fall_sum"]) / max(counts["loss_count"], 1))


METRICS: dict[str, Ratio | Formula] = {
    "rollout_mse": mean_of("rollout_sum", "lower"),
    "one_step_mse": mean_of("one_step_sum", "lower"),
    "loss": LOSS,
    "baseline.rollout_mse": Formula(_better_baseline, "lower"),
    "baseline.still_mse": mean_of("still_sum", "lower"),
    "baseline.free_fall_mse": mean_of("fall_sum", "lower"),
}


class Evaluate(Judging):
    main: str = Field("rollout_mse", description=Judging.model_fields["main"].description)
    tolerance: float = tolerance_field(TOLERANCE)
    gravity: list[float] | None = Field(
        None,
        description="For the baseline: the acceleration per step along each axis, which is g·dt². "
        "Null takes that of the particles seen falling in train.",
    )


def _baseline_gravity(scene: Scene) -> Array:
    gravity = params.load("evaluate", Evaluate).gravity
    if gravity is None:
        gravity = scene.gravity
        note(f"the baseline falls with {format_vector(gravity)} per step² (evaluate.gravity)")
    elif len(gravity) != scene.dim:
        raise UserError(f"params.yaml: evaluate.gravity needs {scene.dim} numbers")
    return np.array(gravity)


class ParticlesEvaluation(Evaluation):
    metrics, tolerance = METRICS, TOLERANCE
    headline = ("rollout_mse", "baseline.rollout_mse", "one_step_mse")
    checksums = ("loss_count", "position_sum")

    def __init__(self, model: nn.Module, features: Features, test: Store) -> None:
        self.model, self.features, self.scene, self.test = model, features, features.scene, test
        self.given = features.history + 1
        self.units = sorted(long_enough(test, features.history))
        steps = [test.steps[unit] - self.given for unit in self.units]
        self.samples, self.longest, self.chosen = sum(steps), max(steps), {}
        self.fingerprint = hashlib.sha256("".join(test.digests.values()).encode()).hexdigest()
        self.gravity = _baseline_gravity(self.scene)
        train, valid, tested = (list(Store(store_path(split)).digests.values()) for split in SPLITS)
        self.twins = Twins(np.isin(valid, train).mean(), np.isin(tested, train).mean())
        self._rows: dict[str, SampleRow] = {}  # of the units that were scored

    def score(self, unit: str) -> Counts:
        true = self.test[unit]
        steps, free = len(true.positions) - self.given, self.scene.free(true.types).sum()
        errors = self._rollout_errors(true, steps)
        totals = dict(zip(PREDICTORS, errors.sum(axis=0).tolist(), strict=True))
        by_step = errors[:steps, 0] / max(free, 1)
        self._rows[unit] = SampleRow(
            id=unit,
            truth=f"{counted(len(true.types), 'particle')}, {len(true.positions)} frames",
            prediction=f"ends {np.sqrt(by_step[-1] * self.scene.dim):.3g} off",  # the rms distance
            loss=float(by_step.mean()),
            kind="trajectory",
        )
        return {
            "loss_count": steps * int(free),
            **{f"{predictor}_sum": total for predictor, total in totals.items()},
            **self._one_step_sums(true),
            "errors_by_step": errors,
            "particles_by_step": free * (np.arange(self.longest) < steps),
        }

    def sample_rows(self, unit: str) -> Iterable[SampleRow]:
        return [self._rows.pop(unit)]

    def _rollout_errors(self, true: Trajectory, steps: int) -> Array:
        """Sum the squared errors as [step, predictor], with zeros after the trajectory's end."""
        first_frames = true.frames(0, self.given)
        rollouts = zip(
            model_rollout(self.model, self.features, true, steps),
            repeat(first_frames[-1], steps),
            free_fall(first_frames, self.scene, self.gravity, steps),
            strict=True,
        )
        free, errors = self.scene.free(true.types), np.zeros((self.longest, len(PREDICTORS)))
        for step, guesses in enumerate(rollouts):
            frame = true.frame(self.given + step)
            for predictor, guess in enumerate(guesses):
                errors[step, predictor] = _sum_of_mse(self.scene.box.shortest(guess - frame)[free])
        return errors

    def _one_step_sums(self, true: Trajectory) -> dict[str, float]:
        """Sum the errors of single steps from true frames, their loss, and a checksum."""
        free = self.scene.free(true.types)
        one_step = loss = position = 0.0
        for frames in true.windows(self.given + 1):
            example = self.features.example(frames, true, rng=None)
            outputs = self.features.outputs(self.model, example.graph).cpu()
            missed = (outputs - example.targets).numpy() * self.features.acceleration_scale
            one_step += _sum_of_mse(missed[free])
            loss += squared_error(outputs, example)[0].item()
            position += float(np.square(frames[-1] - self.scene.box.lower).sum())
        return {"one_step_sum": one_step, "loss_sum": loss, "position_sum": position}

    def draw_charts(self, totals: Counts, folder: Path) -> None:
        means = totals["errors_by_step"] / np.maximum(totals["particles_by_step"], 1)[:, None]
        draw_errors(dict(zip(PREDICTORS.values(), means.T, strict=True)), folder / "error.png")

    def draw(self, totals: Counts, folder: Path) -> None:
        true = self.test[self.units[0]]
        steps = range(self.given, len(true.positions))
        predicted = model_rollout(self.model, self.features, true, len(steps))
        save_animation(folder / "rollout.gif", true, predicted, steps, self.scene)


def _sum_of_mse(differences: Array) -> float:
    """Average the squares of [particle, axis] over the axes, and sum them over the particles."""
    return float(np.square(differences).mean(axis=1).sum())
