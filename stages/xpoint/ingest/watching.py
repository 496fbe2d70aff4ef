"""Keeping DVC from hashing the files of a run's folder that hold no field.

DVC applies .dvcignore only inside the project, so a folder elsewhere is reached through a link.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from pathspec import GitIgnoreSpec

from stages.console import counted, listed, note, warn
from stages.xpoint.field.paths import LINK
from stages.xpoint.ingest.catalog import folders, is_companion, may_hold_frames

IGNORE = Path(".dvcignore")
HEAVY_BYTES = 100e6


def other_series(source: Path, frames: Iterable[Path]) -> str:
    """Write rules that ignore files which only look like frames, such as particles_12.h5."""
    read = {path.name for path in frames}
    names = (path.name for path in _files(source) if may_hold_frames(path))
    series = {re.sub(r"\d+(?=.*\.)", "[0-9]*", name) for name in names if _is_plain(name)}
    unread = (it for it in sorted(series) if not any(fnmatchcase(name, it) for name in read))
    return "".join(f"/{LINK}/**/{pattern}\n" for pattern in unread)


def check_watched(source: Path, frames: Iterable[str]) -> None:
    """Say so if DVC hashes much that was not read, or would miss a change to what was."""
    if not source.is_dir():
        return
    inside = not source.is_absolute() and ".." not in source.parts and IGNORE.is_file()
    rules = IGNORE.read_text(encoding="utf-8", errors="replace").splitlines() if inside else []
    ignored, read = GitIgnoreSpec.from_lines(rules).match_file, {source / file for file in frames}
    if hidden := sorted(str(path) for path in read if ignored(path)):
        warn(f"DVC will not notice a change to {listed(hidden)}, which {IGNORE} hides")
    within = {folder for file in read for folder in file.parents if source in folder.parents}
    if links := sorted(str(folder) for folder in within if folder.is_symlink()):
        warn(f"DVC will not notice a change in {listed(links)}; link files there, not folders")
    idle = [p for p in _files(source) if not (p in read or is_companion(p) or ignored(p))]
    if (size := sum(path.stat().st_size for path in idle if path.exists())) > HEAVY_BYTES:
        linked = source.as_posix().startswith(LINK.as_posix())
        linking = f"link to it from {LINK}, and make that convert.source"
        way_out = f"name them in {IGNORE}" if linked else linking
        note(
            f"{source}: DVC also hashes {counted(len(idle), 'file')} of {size / 1e9:.1f} GB that "
            f"convert does not read ({listed(path.name for path in idle)}); {way_out}"
        )


def _files(source: Path) -> list[Path]:
    return [path for _, files in folders(source) for path in files]


def _is_plain(name: str) -> bool:
    """Tell whether a name can stand in a rule as it is."""
    return bool(re.fullmatch(r"[\w.+-]+", name))
