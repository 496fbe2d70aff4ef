"""The options for reading frames, which the convert stage and the commands share."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from stages.console import UserError
from stages.params import Section, check


def frame_range(text: str) -> range:
    """`5`, `2-10`, `2-` or `-10`, both ends included."""
    match = re.fullmatch(r"(\d*)\s*(-?)\s*(\d*)", text.strip())
    if not match or not (match[1] or match[3]) or (match[3] and not match[2]):
        raise ValueError("a range of frames looks like 2-10, 2-, -10 or 5")
    last = match[3] if match[2] else match[1]
    numbers = range(int(match[1] or 0), int(last) + 1 if last else 2**62)
    if not numbers:
        raise ValueError("the range ends before it starts")
    return numbers


def _checked_range(text: str) -> str:
    frame_range(text)
    return text


class Reading(Section):
    pattern: str = Field(
        "*", description="Read only files whose name, or path below the source, matches this."
    )
    frames: Annotated[str, AfterValidator(_checked_range)] | None = Field(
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


def from_flags(flags: Mapping[str, object]) -> Reading:
    """The options from command-line flags of the same names."""
    try:
        return check(Reading, flags)
    except UserError as error:
        key, cause = str(error).split(" ", 1)
        raise UserError(f"--{key.replace('_', '-')} {cause}") from None
