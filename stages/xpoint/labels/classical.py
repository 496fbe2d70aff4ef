"""The classical method in full: denoise, find the nulls, and keep the deep ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import numpy as np

from stages.console import flag, warn
from stages.formats.files.memory import fits
from stages.xpoint.field.frame import Array, Frame
from stages.xpoint.field.physics import noise_share
from stages.xpoint.field.points import Found
from stages.xpoint.field.spectrum import analyse
from stages.xpoint.labels.denoising import denoised
from stages.xpoint.labels.depth import deepest_first, depths
from stages.xpoint.labels.finder import nulls_of
from stages.xpoint.labels.noise_floor import noise_floor
from stages.xpoint.labels.options import Finding

NOISY = 0.015  # as a share of the rms of B
SHALLOW = 0.002  # as a share of the range of ψ
FEWEST = 6  # points, for most of them to be shallow
CHECK_BYTES = 100  # a cell; a mere warning must not use up the memory
GROWTH = 1.5  # in the number of a run's points, that calls for another look


@dataclass
class Finder:
    """Finds the points of frame after frame, and warns once of noise and once of shallow points.

    `spell` writes an option and its value as the user would give them: by default, as a flag.
    """

    options: Finding
    spell: Callable[[str, object], str] = lambda name, value: f"{flag(name)} {value}"
    warned: set[str] = field(default_factory=set)
    looked_at: dict[PurePosixPath, int] = field(default_factory=dict)  # points, by folder

    def __call__(self, frame: Frame) -> Found:
        frame, points = self.every_null(frame)
        if self.options.min_depth is not None:
            points = deepest_first(frame, points, self.options.min_depth)
        return Found(frame, points)

    def every_null(self, frame: Frame) -> Found:
        frame = denoised(frame, self.options.denoise)
        points = nulls_of(frame)
        if not self.options.min_depth and fits(CHECK_BYTES * frame.bx.size):
            self._check(frame, points)
        return Found(frame, points)

    def _check(self, frame: Frame, points: dict[str, Array]) -> None:
        """Look only at a run's first frame and at suspicious ones, as a look is slow."""
        run, count = PurePosixPath(frame.file).parent, sum(map(len, points.values()))
        is_new = count > GROWTH * self.looked_at.get(run, -1)
        if is_new:
            self.looked_at[run] = count
        may_be_noisy = not self.options.denoise and "noise" not in self.warned
        may_be_noisy &= frame.masked is None  # whose edge would pass for noise
        if may_be_noisy and (is_new or noise_share(frame.bx, frame.by) > NOISY / 4):
            floor = noise_floor(analyse(frame.bx, frame.by, frame.grid)[1])
            if floor and floor.share > NOISY:
                cause = f"B has about {floor.share:.0%} noise, and so false nulls"
                self._warn("noise", frame, f"{cause}; try {self.spell('denoise', 'auto')}")
        if is_new and count >= FEWEST and self.options.min_depth is None:
            self._check_depths(frame, points)

    def _check_depths(self, frame: Frame, points: dict[str, Array]) -> None:
        if "depth" in self.warned:
            return
        shallow = np.concatenate(list(depths(frame, points).values()))[:, 0] < SHALLOW
        if shallow.mean() > 0.5:
            cause = f"{shallow.sum():,} of its {len(shallow):,} points are shallow"
            hint = f"as false ones on a noisy sheet are; try {self.spell('min_depth', 0.01)}"
            self._warn("depth", frame, f"{cause}, {hint}")

    def _warn(self, topic: str, frame: Frame, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warn(f"{frame.file}: {message}")
