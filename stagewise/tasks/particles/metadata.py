"""The metadata.json of GNS and LagrangeBench, which may be missing, or wrong in parts."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stagewise.core.console import UserError, explaining, listed, warn
from stagewise.core.nesting import parse_json
from stagewise.core.splits import Split
from stagewise.tasks.particles.box import Array


class Metadata:
    """The contents of a metadata.json that need not exist. A key that is null counts as absent."""

    def __init__(self, path: Path, for_rollouts: bool = False) -> None:
        self.path, self.for_rollouts = path, for_rollouts
        with explaining(path, "is not valid JSON; mend or remove it", ValueError):
            top = parse_json(path.read_bytes()) if path.exists() else {}
        if not isinstance(top, dict):
            raise UserError(f"{path}: expected an object with keys such as bounds")
        # GNS may nest the keys under `train` and `rollout`.
        train, rollout = _stated(top.get("train")), _stated(top.get("rollout"))
        self._rollout_values = train | _stated(top) | rollout
        self.values = self._rollout_values if for_rollouts else rollout | _stated(top) | train

    def bounds(self, dim: int) -> Array | None:
        bounds = self.numbers("bounds", dim, 2)
        if bounds is not None and (bounds[:, 0] >= bounds[:, 1]).any():
            self.distrust("bounds", "each must be [lower, upper]")
            return None
        return bounds

    def periodic(self, dim: int) -> Array | None:
        key = "periodic_boundary_conditions"
        if isinstance(self.values.get(key), list):
            del self.values[key][dim:]  # LagrangeBench lists three axes in 2-D too
        return self.numbers(key, dim)

    @property
    def is_lagrangebench(self) -> bool:
        return "sequence_length_train" in self.values

    def numbers(self, key: str, *shape: int) -> Array | None:
        """Give a key's value if it is finite and has this shape. Warn of any other value."""
        if key not in self.values:
            return None
        try:
            values = np.array(self.values[key], float)
            if values.shape == shape and np.isfinite(values).all():
                return values
        except (TypeError, ValueError):
            pass
        expected = f"{'×'.join(map(str, shape))} numbers" if shape else "a number"
        self.distrust(key, f"the data needs {expected}")
        return None

    def positive(self, key: str) -> float | None:
        value = self.numbers(key)
        if value is not None and value <= 0:
            self.distrust(key, "it must be positive")
            return None
        return None if value is None else float(value)

    def distrust(self, key: str, cause: str) -> None:
        fault = f"{self.path}: {key} is {json.dumps(self.values.pop(key))}, but {cause}"
        if self.for_rollouts:  # where the model's box or interval would stand in, unchecked
            raise UserError(f"{fault}; mend or remove that key")
        warn(f"{fault}; it is not used")

    def check_sizes(self, dim: int, steps: Mapping[Split, Sequence[int]]) -> None:
        """Warn of wrong sizes. `steps` has each trajectory's length, by splits that have a file."""
        if self.values.get("dim", dim) != dim:
            self.distrust("dim", f"the positions have {dim} axes")
        for split, lengths in steps.items():
            values = self.values if split == "train" else self._rollout_values
            measured = {
                "sequence_length": set(lengths),
                f"sequence_length_{split}": set(lengths),
                f"num_trajs_{split}": {len(lengths)},
            }
            for key, found in measured.items():
                # DeepMind counts the steps between the frames.
                steps_between = [count - (key == "sequence_length") for count in found]
                if key in values and [values[key]] not in (list(found), steps_between):
                    stated, true = json.dumps(values[key]), listed(map(str, sorted(found)))
                    warn(f"{self.path}: {key} is {stated}, but {split} has {true}")


def _stated(section: Any) -> dict[str, Any]:
    if not isinstance(section, dict):
        return {}
    return {key: value for key, value in section.items() if value is not None}
