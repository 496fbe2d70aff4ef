"""What convert learns of a data set from train, under the keys of GNS's metadata.json."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stages.formats.versions import Format
from stages.particles.space import Box

FORMAT = Format("stagewise.scene", 1)


@dataclass(frozen=True)
class Scene:
    """Velocities and accelerations are differences per step, with a value for each axis."""

    bounds: list[list[float]]
    periodic_boundary_conditions: list[bool]
    default_connectivity_radius: float
    vel_mean: list[float]
    vel_std: list[float]
    acc_mean: list[float]
    acc_std: list[float]
    gravity: list[float]
    particle_types: list[int]
    prescribed_types: list[int]
    material_mean: float
    material_std: float  # 0 if there is no material property, or only one value of it
    dim: int
    dt: float | None
    sequence_length: int | None  # if all trajectories share one

    @cached_property
    def box(self) -> Box:
        return Box(self.bounds, self.periodic_boundary_conditions)

    def free(self, types: NDArray[np.int64]) -> NDArray[np.bool_]:
        """The particles whose motion is to be predicted."""
        return ~np.isin(types, self.prescribed_types)

    def save(self, path: Path) -> None:
        text = json.dumps({**FORMAT.stamp, **asdict(self)}, indent=2)
        path.write_text(text + "\n", encoding="utf-8")


def read_scene(path: Path) -> Scene:
    values = json.loads(path.read_bytes())
    FORMAT.require(values, path)
    return Scene(**{key: value for key, value in values.items() if key not in FORMAT.stamp})
