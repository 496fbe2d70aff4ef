"""Keeping DVC from hashing the files of a run's folder that hold no field.

DVC applies .dvcignore only inside the project, so a folder elsewhere is reached through a link.
"""

import re
import shlex
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from pathspec import GitIgnoreSpec

from stagewise.core.console import Question, UserError, counted, listed, note
from stagewise.tasks.xpoint.field.paths import LINK
from stagewise.tasks.xpoint.ingest.catalog import (
    folders,
    is_companion,
    may_hold_frames,
    numbered_stem,
)
from stagewise.tasks.xpoint.ingest.snapshots import FieldFile
from stagewise.tasks.xpoint.readers.openpmd import ADIOS_SUFFIXES
from stagewise.tasks.xpoint.readers.registry import SUFFIXES, is_folder

IGNORE = Path(".dvcignore")
HEAVY_BYTES = 100e6
PARTICLES = re.compile("[Pp]article|^prtl")  # names that the stock rules hide, whatever the suffix


def ignore_rules(source: Path, files: Iterable[FieldFile]) -> str:
    """Write the rules that this folder needs after the stock ones, which go by suffix alone.

    They ignore each series that only looks like frames, such as particles_12.h5, and bring back
    each that is read under a name of its own, such as flds.tot.012.
    """
    read = {path for file in files for path in (file.path, *file.parts)} - {source}
    read = {path for path in read if path.is_relative_to(source)}
    series = {(path.parent, _series(path)) for path in read}
    hidden = {_series(it) for it in read if it.parent.suffix not in ADIOS_SUFFIXES and _is_odd(it)}
    rules = {f"!/{LINK}/**/{pattern}" for pattern in hidden}
    others = (it for it in _files(source) if not (it in read or is_companion(it) or _is_odd(it)))
    for folder, pattern in {(it.parent, _series(it)) for it in others if may_hold_frames(it)}:
        homes = {home for home, its in series if _overlap(its, pattern)}
        if folder not in homes:  # WarpX may give its particles a folder, and the fields' names
            place = Path(LINK, *map(_escaped, folder.relative_to(source).parts))
            rule = f"/{place.as_posix()}/{pattern}" if homes else f"/{LINK}/**/{pattern}"
            rules |= {rule, f"{rule}/**"} if pattern.endswith(ADIOS_SUFFIXES) else {rule}
    return "".join(f"{rule}\n" for rule in sorted(rules, key=lambda it: (it[0] == "!", it)))


def check_watched(source: Path, read: set[Path]) -> None:
    """Stop if DVC would miss a change to the files that are read. Say so if it hashes much else."""
    if not is_folder(source):
        return
    inside = not source.is_absolute() and ".." not in source.parts and IGNORE.is_file()
    rules = IGNORE.read_text(encoding="utf-8", errors="replace").splitlines() if inside else []
    ignored = GitIgnoreSpec.from_lines(rules).match_file
    below = sorted(it for it in read if it.is_relative_to(source) and it.is_file())
    if hidden := [it for it in below if ignored(it)]:
        lines = {f"!/{_escaped_path(source)}/**/{_series(it)}" for it in hidden}
        raise UserError(
            f"DVC would not notice a change to {listed(map(str, hidden))}, which {IGNORE} hides; "
            f"add {' and '.join(sorted(lines))} at its end, or leave them out by convert.pattern"
        )
    require_real_folders(source, read)
    idle = [p for p in _files(source) if not (p in read or is_companion(p) or ignored(p))]
    if (size := sum(path.stat().st_size for path in idle if path.exists())) > HEAVY_BYTES:
        linked = source.as_posix().startswith(LINK.as_posix())
        linking = f"link to it from {LINK}, and make that convert.source"
        way_out = f"name them in {IGNORE}" if linked else linking
        note(
            f"{source}: DVC also hashes {counted(len(idle), 'file')} of {size / 1e9:.1f} GB that "
            f"convert does not read ({listed(path.name for path in idle)}); {way_out}"
        )


def require_real_folders(source: Path, read: Iterable[Path]) -> None:
    """Stop at frames in a linked sub-folder, as DVC does not look into one."""
    within = {folder for file in read for folder in file.parents if source in folder.parents}
    if links := sorted(folder for folder in within if folder.is_symlink()):
        link, target = (shlex.quote(str(it)) for it in (links[0], links[0].resolve()))
        raise Question(
            f"DVC would not notice a change in {listed(map(str, links))}, as it follows links to "
            "files but not to sub-folders",
            {"to link each file of such a folder": f"rm {link} && cp -rs {target} {link}"},
        )


def _escaped_path(path: Path) -> str:
    return "/".join(map(_escaped, path.parts))


def _files(source: Path) -> list[Path]:
    return [path for _, files in folders(source) for path in files]


def _series(path: Path) -> str:
    """Write a pattern for the files that are named alike but for their numbers."""
    stem = numbered_stem(path)
    return re.sub(r"\d+", "[0-9]*", _escaped(stem)) + _escaped(path.name[len(stem) :])


def _escaped(name: str) -> str:
    """Let any character stand for one that has a meaning in a rule."""
    return re.sub(r"[^\w.+=,-]", "?", name)


def _overlap(series: str, pattern: str) -> bool:
    return fnmatchcase(series.replace("[0-9]*", "0"), pattern)


def _is_odd(path: Path) -> bool:
    """Tell whether the stock rules hide a file."""
    return path.suffix not in SUFFIXES or bool(PARTICLES.search(path.name))
