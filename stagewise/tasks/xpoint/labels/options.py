"""The options of the classical finder, which the label stage and `find` share."""

from contextlib import suppress
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from stagewise.core.params import Section

WIDEST = 1000


def _width(value: object) -> object:
    if value == "auto":
        return value
    with suppress(ValueError):
        width = float(str(value))
        if 0 <= width <= WIDEST:
            return width
    raise ValueError(f"give auto, or a width from 0 to {WIDEST:,} cells")


Denoise = Annotated[Literal["auto"] | float, BeforeValidator(_width)]


class Finding(Section):
    denoise: Denoise = Field(
        "auto",
        description="Take noise off B first: auto, which leaves clean frames as they are, or the "
        "width in cells of the narrowest structures to keep. 0 gives the raw nulls.",
    )
    min_depth: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Keep only the points with this much flux of their own, as a share of the "
        "range of ψ. Try 0.01.",
    )
