"""The files, sheets and columns whose names give a split of records."""

from collections.abc import Sequence
from pathlib import Path

from stagewise.core.splits import SPLITS, Split, named_split
from stagewise.io import delimited
from stagewise.io.paths import PARQUET, UNREAD, WORKBOOK
from stagewise.io.records import JSON_SUFFIXES
from stagewise.io.text import PACKED_SUFFIXES

SPLIT_COLUMNS = ("split", "set", "subset", "dataset", "partition", "fold")
UNLABELLED = "-1"  # for the answers of a test, in Hugging Face's data sets
# In order of preference, where one split comes in several.
FORMATS = (
    PARQUET,
    delimited.SUFFIXES,
    JSON_SUFFIXES,
    WORKBOOK,
    (".txt", ".dat", ".data"),
    PACKED_SUFFIXES,
    UNREAD,
)


def file_split(folder: Path, path: Path) -> Split | None:
    """Read a split from the name of a file, or of its folders below `folder`."""
    name = Path(path.stem) if path.suffix.lower() in PACKED_SUFFIXES else path
    return named_split([*path.relative_to(folder).parts[:-1], name.stem])


def with_other_splits(folder: Path, chosen: Sequence[Path], files: Sequence[Path]) -> list[Path]:
    """Add to the chosen files those that hold another split, in whatever format."""
    found = set(chosen)
    for split in set(SPLITS) - {file_split(folder, path) for path in chosen}:
        named = [path for path in files if file_split(folder, path) == split]
        for suffixes in FORMATS:
            if in_format := [path for path in named if path.suffix.lower() in suffixes]:
                found.update(in_format)
                break
    return [path for path in files if path in found]


def split_sheets(path: Path) -> list[str]:
    """List a workbook's sheets that name a split, if they are train and another."""
    if path.suffix.lower() not in WORKBOOK:
        return []
    from stagewise.io.workbook import open_sheets  # openpyxl is slow to import

    with open_sheets(path) as sheets:
        named = {title: split for title in sheets if (split := named_split([title]))}
    return list(named) if {"train"} < set(named.values()) else []
