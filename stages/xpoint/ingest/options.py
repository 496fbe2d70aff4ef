"""The options for reading frames, which the convert stage and the commands share."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from stages.params import Section
from stages.xpoint.field.ranges import frame_range

Range = Annotated[str, AfterValidator(lambda text: frame_range(text) and text)]


class Reading(Section):
    pattern: str = Field(
        "*", description="Read only files whose name, or path below the source, matches this."
    )
    frames: Range | None = Field(
        None, description="Read only these frame numbers, such as 2-10 or 50-."
    )
    periodic: Literal["auto", "xy", "x", "y", "none"] = Field(
        "auto", description="The periodic axes; auto detects them for each run."
    )
    subcells: int = Field(
        1,
        ge=1,
        le=16,
        description="Samples per cell and axis of modal data; 1 is the cell average.",
    )
    basis: Literal["serendipity", "tensor"] = Field(
        "serendipity", description="The basis of modal Gkeyll files that do not state theirs."
    )
    poly_order: int | None = Field(
        None, ge=1, le=3, description="The order of modal Gkeyll files that do not state theirs."
    )
