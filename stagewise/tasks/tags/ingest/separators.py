"""Which mark, if any, joins the tags in a cell. Cells come counted, by their text."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

NEVER_IN_TAGS = ";|\t\n"
IN_NAMES = " _-."
MARK = re.compile(r"[\W_]")
LONG_MARK = re.compile(r" [^\w\s]+ | and | AND |;#")  # the last is SharePoint's
DECIMAL = re.compile(r"-?\d*\.\d+")


@dataclass(frozen=True)
class Evidence:
    """How the parts between a mark behave. Tags come alone and in any company; words do not."""

    mark: str
    example: str
    joined: int  # different cells with the mark
    cells: int  # different cells in all
    parts: int  # different parts of all cells
    alone: float  # the share of the parts of joined cells that are a whole cell elsewhere
    loose: float  # and of those that are, or that come both first and later
    is_varied: bool  # whether most documents have a joined cell of their own

    @property
    def is_shown(self) -> bool:
        is_list = self.mark == "," and self.loose > 0.8 and self.joined > 2 * self.parts
        return self.mark[0] in NEVER_IN_TAGS or is_list or (self.alone > 0.8 and self.joined > 2)

    @property
    def is_likely(self) -> bool:
        if self.is_shown or self.alone > 0.5 or (self.loose > 0.5 and self.parts < self.cells):
            return True
        if self.mark == "," and re.search(r",\S", self.example):
            return True
        if self.joined > self.parts and (self.mark not in IN_NAMES or self.loose > 0.3):
            return True
        return self.loose > 0.3 and (self.is_varied or self.mark == ",")


def shown_separator(cells: Mapping[str, int]) -> Evidence | None:
    return _best([found for found in _evidence(cells) if found.is_shown])


def likely_separator(cells: Mapping[str, int]) -> Evidence | None:
    return _best([found for found in _evidence(cells) if found.is_likely])


def _best(candidates: list[Evidence]) -> Evidence | None:
    def rank(found: Evidence) -> tuple[bool, float, int]:
        return found.mark[0] in NEVER_IN_TAGS, found.alone + found.loose, found.joined

    return max(candidates, key=rank, default=None)


def _evidence(cells: Mapping[str, int]) -> Iterator[Evidence]:
    cells = {cell: count for cell, count in cells.items() if not DECIMAL.fullmatch(cell)}
    text = "a".join(cells)
    for mark in sorted({*MARK.findall(text), *LONG_MARK.findall(text)}):
        split = {cell: [*filter(None, map(str.strip, cell.split(mark)))] for cell in cells}
        if not (joined := {cell: parts for cell, parts in split.items() if len(parts) > 1}):
            continue
        uses: Counter[str] = Counter()
        for cell, parts in joined.items():
            uses.update(dict.fromkeys(parts, cells[cell]))
        alone = {parts[0] for parts in split.values() if len(parts) == 1}
        first = {parts[0] for parts in joined.values()}
        later = {part for parts in joined.values() for part in parts[1:]}
        yield Evidence(
            mark,
            max(joined, key=cells.__getitem__),
            len(joined),
            len(cells),
            len(alone | uses.keys()),
            sum(uses[part] for part in alone) / uses.total(),
            sum(uses[part] for part in alone | (first & later)) / uses.total(),
            len(joined) > sum(cells.values()) / 2,
        )
