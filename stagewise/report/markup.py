"""Putting names and values from a project into Markdown, where they must stay text."""

import json
import re
from collections.abc import Iterable, Sequence

LONGEST = 80  # characters


def code(value: object) -> str:
    """Make a code span: the one place where GitHub makes no link, mention, emoji or formula."""
    text = value if isinstance(value, str) and value.strip() else json.dumps(value, default=str)
    text = "".join(char if char.isprintable() else "\N{REPLACEMENT CHARACTER}" for char in text)
    if len(text) > LONGEST:
        text = f"{text[: LONGEST // 2]}…{text[-LONGEST // 2 :]}"
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    gap = " " if "`" in text else ""
    return f"{fence}{gap}{text}{gap}{fence}"


def table(rows: Sequence[Sequence[str]], right: Iterable[int]) -> str:
    """Make a table with the first row as its header, padded to be read in a terminal too."""
    cells, right = [[cell.replace("|", "\\|") for cell in row] for row in rows], set(right)
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * (w - 1) + (":" if n in right else "-") for n, w in enumerate(widths)])
    padded = (
        [(cell.rjust if n in right else cell.ljust)(widths[n]) for n, cell in enumerate(row)]
        for row in cells
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)
