"""The flags of `find`, `predict` and `track`."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from stagewise.tasks.xpoint.labels.options import Finding
from stagewise.tasks.xpoint.readers.options import Reading


class FindFlags(Finding, Reading):
    """The flags of `find`."""


class PredictFlags(Reading):
    threshold: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The lowest score to report: higher for precision, lower for recall. By "
        "default it is the best on validation.",
    )
    zoom: float = Field(
        1, ge=0.01, le=8, description="Resample frames by this factor, for a heatmap or mask model."
    )
    kinds: Literal["X", "XO"] = Field("X", description="Report O-points too, with XO.")
    min_depth: float | None = Finding.model_fields["min_depth"]  # type: ignore[assignment]


class TrackFlags(Finding, Reading):
    model: Path | None = Field(None, description="Find the points with this trained model.")
    device: str | None = Field(None, description="Where the model runs, as for predict.")
    threshold: float | None = PredictFlags.model_fields["threshold"]  # type: ignore[assignment]
    movie: Path | None = Field(None, description="Write a .gif, or with ffmpeg an .mp4.")
