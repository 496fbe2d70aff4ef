"""The classical method in full: denoise, find the nulls, and keep the deep ones."""

from dataclasses import dataclass, field

import numpy as np
from scipy.spatial import KDTree

from stagewise.core.console import counted
from stagewise.tasks.xpoint.field.frame import Frame
from stagewise.tasks.xpoint.field.points import Found
from stagewise.tasks.xpoint.labels.denoising import Denoiser, denoised
from stagewise.tasks.xpoint.labels.depth import deepest_first
from stagewise.tasks.xpoint.labels.finder import nulls_of, raw_nulls
from stagewise.tasks.xpoint.labels.options import Finding

CROWDED = 4.0  # cells between two nulls
FEWEST = 4  # nulls, for most of them to be crowded


@dataclass
class Finder:
    """Finds the points of frame after frame, and keeps count of those that it denoised."""

    options: Finding
    denoised_files: list[str] = field(default_factory=list)  # once for each frame

    def __call__(self, frame: Frame) -> Found:
        frame, points = self.every_null(frame)
        if self.options.min_depth is not None:
            points = deepest_first(frame, points, self.options.min_depth)
        return Found(frame, points)

    def every_null(self, frame: Frame) -> Found:
        if not self.options.denoise:
            return Found(frame, raw_nulls(frame))
        smooth = denoised(frame, self.options.denoise)
        found = nulls_of_quiet_frame(frame) if smooth is frame else Found(smooth, nulls_of(smooth))
        if found.frame is not frame:
            self.denoised_files.append(frame.file)
        return found

    def in_words(self) -> str:
        """Say, as the end of a summary line, how many frames were denoised."""
        count = len(self.denoised_files)
        return f"; took noise off {counted(count, 'frame')}" if count else ""


def nulls_of_quiet_frame(frame: Frame) -> Found:
    """Find the nulls of a frame that counts as clean.

    Along a flat current sheet, even the faintest noise makes a crowd of false nulls. It is taken
    off only where that is seen to happen.
    """
    as_given = Found(frame, nulls_of(frame))
    places = np.concatenate([*as_given.points.values()])
    if len(places) < FEWEST:
        return as_given
    gaps = KDTree(places, boxsize=frame.grid.boxsize).query(places, 2)[0][:, 1]
    if np.median(gaps) > CROWDED:
        return as_given
    smooth = Denoiser(frame, faintest=0).denoised("auto")
    points = nulls_of(smooth)
    is_thinned = sum(map(len, points.values())) <= len(places) / 2
    return Found(smooth, points) if is_thinned else as_given
