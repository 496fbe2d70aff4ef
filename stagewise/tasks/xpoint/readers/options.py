"""The options for reading frames, which the convert stage and the commands share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from stagewise.core.console import Question
from stagewise.core.params import Section
from stagewise.tasks.xpoint.field.ranges import frame_range

Range = Annotated[str, AfterValidator(lambda text: frame_range(text) and text)]
ROLES = "psi", "bx", "by", "bz", "br", "jz", "x", "y", "z", "r", "time"
UNLABELLED = {1: ("psi",), 2: ("bx", "by"), 3: ("bx", "by", "bz")}


def _entries(value: object) -> object:
    """Split at commas, so that a list may be given as one word."""
    if value is None:
        return []
    words = [value] if isinstance(value, str) else value
    if not isinstance(words, list):
        return value
    entries = ",".join(map(str, words)).split(",")
    return [entry.strip() for entry in entries if entry.strip()]


def _names(value: object) -> object:
    """Parse `bx=B1,by=B2`, or just `B1,B2`."""
    entries = _entries(value)
    if isinstance(entries, list):
        pairs = [entry.partition("=")[::2] for entry in entries]
        if not any("=" in entry for entry in entries) and len(entries) in UNLABELLED:
            pairs = list(zip(UNLABELLED[len(entries)], entries, strict=True))
    elif isinstance(value, dict):
        pairs = list(value.items())
    else:
        return value
    names = {str(role).strip().lower(): str(name or "").strip() for role, name in pairs}
    if names.keys() - ROLES or not all(names.values()) or len(names) < len(pairs):
        raise ValueError(f"write it like bx=B1,by=B2, with any of {', '.join(ROLES)}, each once")
    return names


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
    names: Annotated[dict[str, str], BeforeValidator(_names)] = Field(
        {}, description="What the file calls its arrays, such as bx=B1,by=B2,x=xc or psi=flux."
    )
    plane: Literal["auto", "xy", "xz", "yz", "rz"] = Field(
        "auto", description="The file's two axes and components of B, which become x and y."
    )
    order: Literal["auto", "xy", "yx", "xz", "zx", "yz", "zy", "rz", "zr"] = Field(
        "auto", description="How the arrays are indexed: yx for [y, x], as from Fortran."
    )
    staggered: bool = Field(
        False,
        description="B lies on the cells' faces, Bx at (i, j+½) and By at (i+½, j), even if its "
        "divergence does not show that.",
    )
    ghosts: int = Field(0, ge=0, description="Ghost cells to leave out on every side.")
    sample: Annotated[list[str], BeforeValidator(_entries)] = Field(
        [], description="Other fields, such as Ez, to store or to give at each point."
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


@contextmanager
def asking_for_parameters() -> Iterator[None]:
    """Have a question's answers name keys of the `convert` section, in place of flags."""
    try:
        yield
    except Question as question:
        cause, answers = question.args
        lines = {
            meaning: re.sub(r"(?:^| )--(\w+) ", r", convert.\1: ", flags).removeprefix(", ")
            for meaning, flags in answers.items()
        }
        raise Question(cause, lines) from None
