"""Knowing source files by their hashes: those that a model names, and those of earlier releases."""

import csv
import hashlib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from stagewise.core.project import STAGES

# The files that each release copied into a project. `python -m tests.scaffold.copies` writes it.
RELEASES = Path(__file__).with_name("releases.csv")
FORMER_SOURCES = STAGES / "former_sources.txt"
DIGITS = 10


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


@cache
def released_files() -> dict[str, dict[str, list[str]]]:
    """Read the starts of the hashes that a file could have, by release and by path in a project."""
    header, *rows = csv.reader(RELEASES.read_text(encoding="utf-8").splitlines())
    releases = {}
    for column, release in enumerate(header[1:], 1):
        releases[release] = {row[0]: row[column].split() for row in rows if row[column]}
    return releases


def is_released(path: str, digest: str) -> bool:
    return any(digest[:DIGITS] in files.get(path, ()) for files in released_files().values())


def source_hashes(root: Path, names: Iterable[str]) -> dict[str, str]:
    """Hash these files below stages/, except stock ones that an upgrade has since deleted."""
    hashes = {}
    for name in names:
        path = root / STAGES / name
        was_stock = any(f"stages/{name}" in files for files in released_files().values())
        if path.exists() or not was_stock:
            hashes[name] = text_hash(path.read_text(encoding="utf-8"))
    return hashes


def former_line(name: str, then: str | None, now: str | None) -> str:
    """Make the line of FORMER_SOURCES which says that two versions of a file compute the same."""
    return f"{name} {(then or '-')[:DIGITS]} {(now or '-')[:DIGITS]}"


def changed_sources(root: Path, then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """List the files whose hashes differ, unless the library or FORMER_SOURCES stands in."""
    record = root / FORMER_SOURCES
    text = record.read_text(encoding="utf-8-sig") if record.exists() else ""
    vouched = {line.strip() for line in text.splitlines()}
    changed = []
    for name in sorted({*then, *now}):
        is_same = then.get(name) == now.get(name)
        is_in_library = name not in now and is_released(f"stages/{name}", then[name])
        is_vouched = former_line(name, then.get(name), now.get(name)) in vouched
        if not (is_same or is_in_library or is_vouched):
            changed.append(name)
    return changed
