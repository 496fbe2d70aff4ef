"""Finding a file of a cached output as a run left it, on this machine and by its hash alone."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from stagewise.core.dvc_files import dvc_root_of, file_md5
from stagewise.report.hashes import Files, Hashed
from stagewise.report.revision import Revision


def cached_file(revision: Revision, outs: Mapping[Path, Hashed], path: Path) -> Path | None:
    """Find the version of `path` that dvc.lock's `outs` record, in DVC's cache or the workspace."""
    out = next((out for out in outs if path.is_relative_to(out)), None)
    if not out or not (md5 := outs[out].md5):
        return None
    cache, in_workspace = _cache_folder(revision.folder), revision.folder / path

    def in_cache(md5: str) -> Path:
        return cache / "files/md5" / md5[:2] / md5[2:]

    if path != out:
        if not _has_hash(in_cache(md5), md5.removesuffix(".dir")):
            # Without the folder's list of files, only the whole folder can be recognised.
            is_same = Files(revision).differ_on_disk(out, outs[out]) is False
            return in_workspace if is_same and in_workspace.is_file() else None
        listing = json.loads(in_cache(md5).read_bytes())
        md5s = {out / entry["relpath"]: entry["md5"] for entry in listing}
        if not (md5 := md5s.get(path)):
            return None
    return next((file for file in (in_cache(md5), in_workspace) if _has_hash(file, md5)), None)


def _has_hash(path: Path, md5: str) -> bool:
    try:
        return file_md5(path) == md5
    except OSError:
        return False


def _cache_folder(project: Path) -> Path:
    """Ask DVC, whose settings have four levels. Without it, or with broken ones, take the usual."""
    dvc_folder = dvc_root_of(project) / ".dvc"
    with suppress(Exception):
        from dvc.config import Config

        return Path(Config(str(dvc_folder))["cache"]["dir"])
    return dvc_folder / "cache"
