"""A project's files as git has them: in a commit, a DVC experiment or the working tree."""

import os
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from subprocess import PIPE, Popen
from typing import IO, Any, cast

from stagewise.core.console import UserError, listed
from stagewise.core.dvc_files import absolute, repository_of
from stagewise.core.dvc_yaml import LOCK, PIPELINE, parse_params, parse_yaml
from stagewise.core.params import suggest
from stagewise.pipeline.programs import ask_git, git, git_bytes
from stagewise.report.markup import code

HERE = Path()
CONFLICT_MARK = re.compile(rb"^<{7} ", re.MULTILINE)
EXPERIMENT = re.compile(r"refs/exps/(\w\w)/(\w+)/(.+)")  # the commit it started from, and its name
STASHED = re.compile(r"dvc-exp:\w+:(\w+):([^:\n]*)")  # likewise, of one that has no result
STASHES = {"refs/exps/celery/failed": "has failed", "refs/exps/celery/stash": "is still queued"}

_parsed_yaml = lru_cache(16)(parse_yaml)  # experiments share most of their files


class Corrupt(Exception):
    """A file that cannot be believed. The message is Markdown."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{code(path.as_posix())} {cause}")
        self.path = path


@dataclass(frozen=True)
class Revision:
    name: str
    files: Mapping[Path, Callable[[], bytes]]
    links: Mapping[Path, Callable[[], bytes | None]]  # give their targets; a submodule has none
    folder: Path  # the project's, in full; the paths start there, and span its whole repository
    commit: str | None  # None for the working tree

    def read(self, path: Path) -> bytes:
        if path not in self.files:
            raise Corrupt(path, "is missing")
        return self.files[path]()

    def below(self, folder: Path) -> list[Path]:
        return sorted(self._by_folder.get(folder, ()))

    @cached_property
    def _by_folder(self) -> dict[Path, list[Path]]:
        below = defaultdict(list)
        for path in self.files:
            for folder in path.parents:
                below[folder].append(path)
        return below

    def may_hold(self, path: Path) -> bool:
        return absolute(self.folder / path).is_relative_to(repository_of(self.folder))

    def changed_since_lock(self, path: Path, *options: str) -> list[str]:
        """List, in full, the files at `path` that differ from those committed with dvc.lock."""
        query = "log", "-1", "--format=%H", self.commit or "HEAD", "--", LOCK
        if not self.may_hold(path) or not (then := ask_git(self.folder, *query)):
            return []
        sides = [then, self.commit] if self.commit else [then]
        query_names = "--literal-pathspecs", "diff", "-z", "--name-only", "--no-renames", *options
        names = git(self.folder, *query_names, "--no-relative", *sides, "--", path).split("\0")
        return [str(repository_of(self.folder) / name) for name in names[:-1]]

    def mapping(self, path: Path) -> dict[str, Any]:
        """Parse a JSON, TOML or YAML file."""
        data = self.read(path)
        if CONFLICT_MARK.search(data):
            remedy = "`stagewise merge` settles those of generated files"
            raise Corrupt(path, f"has the marks of a merge conflict ({remedy})")
        try:
            is_yaml = path.suffix not in (".json", ".toml")
            values = _parsed_yaml(data, path.name) if is_yaml else parse_params(data, path)
        except (ValueError, UserError) as error:
            raise Corrupt(path, f"cannot be read: {code(str(error))}") from None
        if not isinstance(values, dict):
            raise Corrupt(path, "holds no names with values")
        return deepcopy(values)


@contextmanager
def understanding(path: Path) -> Iterator[None]:
    """Call the file corrupt if a block that takes its layout for granted fails."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError):
        raise Corrupt(path, "is not laid out as it should be") from None


def require_project() -> None:
    if not PIPELINE.is_file():
        raise UserError(f"{PIPELINE} is not here; run this from the root of a project")
    if ask_git(HERE, "rev-parse", "--verify", "HEAD") is None:
        raise UserError("git has no commit here; run `git init && git add -A && git commit`")


def working_tree(folder: Path = HERE, name: str = "working tree") -> Revision:
    """Gather what `git add --all` would commit."""
    listing = "ls-files", "-z", "--cached", "--others", "--exclude-standard", ":/"
    files: dict[Path, Callable[[], bytes]] = {}
    links: dict[Path, Callable[[], bytes | None]] = {}
    for path in map(Path, git(folder, *listing).split("\0")[:-1]):
        if (folder / path).is_symlink():
            links[path] = partial(os.readlink, os.fsencode(folder / path))
        elif (folder / path).is_dir():
            links[path] = lambda: None
        elif (folder / path).is_file():
            files[path] = (folder / path).read_bytes
    return Revision(name, files, links, folder.resolve(), None)


def committed(revision: str, name: str | None = None) -> Revision:
    commit, blobs, folder = _commit(revision), _blobs(), HERE.resolve()
    top = repository_of(folder)
    files: dict[Path, Callable[[], bytes]] = {}
    links: dict[Path, Callable[[], bytes | None]] = {}
    for entry in git_bytes(HERE, "ls-tree", "-rz", "--full-tree", commit).split(b"\0")[:-1]:
        mode, kind, blob, from_top = os.fsdecode(entry).replace("\t", " ", 1).split(" ", 3)
        path = Path(from_top if top == folder else os.path.relpath(top / from_top, folder))
        if mode.startswith("100"):
            files[path] = partial(blobs.read, blob)
        else:
            links[path] = partial(blobs.read, blob) if kind == "blob" else lambda: None
    name = name or re.sub(r"^([0-9a-f]{7})[0-9a-f]{33,}$", r"\1", revision)
    return Revision(name, files, links, folder, commit)


def versions(path: Path, commits: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    """Read one file of the project from each of these commits that has it."""
    blobs = _blobs()
    for commit in commits:
        with suppress(UserError):
            yield commit, blobs.read(f"{commit}:./{path.as_posix()}")


@dataclass(frozen=True)
class Experiment:
    name: str
    commit: str
    start: str  # the commit that it started from
    is_current: bool  # whether that is HEAD
    label: str  # its name, or its short hash if that name would mean another revision


def experiments() -> list[Experiment]:
    """List the finished DVC experiments of all commits, those of HEAD first."""
    head, refs = git(HERE, "rev-parse", "HEAD"), _refs()
    matches = list(filter(None, map(EXPERIMENT.fullmatch, refs)))
    uses = Counter(match[3] for match in matches)
    taken = {re.sub("^refs/(heads|tags|remotes/origin)/", "", ref) for ref in refs}
    found = []
    for match in matches:
        name, commit, start = match[3], refs[match[0]], match[1] + match[2]
        is_clear = (start == head or uses[name] == 1) and name not in taken and "," not in name
        label = name if is_clear else commit[:10]
        found.append(Experiment(name, commit, start, start == head, label))
    return sorted(found, key=lambda experiment: not experiment.is_current)


def unfinished_experiments() -> Iterator[tuple[str, str, str]]:
    """Give the start, the name and the state of each experiment in DVC's queue."""
    for ref, state in STASHES.items():
        log = ask_git(HERE, "log", "--walk-reflogs", "--format=%gs", ref, "--") or ""
        for start, name in STASHED.findall(log):
            yield start, name, state


def _refs() -> dict[str, str]:
    lines = git(HERE, "for-each-ref", "--format=%(refname) %(objectname)").splitlines()
    return {ref: target for ref, _, target in (line.partition(" ") for line in lines)}


class _Blobs:
    """Reads any number of git's files through one process."""

    def __init__(self) -> None:
        self._git = Popen(["git", "cat-file", "--batch"], stdin=PIPE, stdout=PIPE)
        weakref.finalize(self, _end, self._git)

    def read(self, blob: str) -> bytes:
        requests, answers = cast(IO[bytes], self._git.stdin), cast(IO[bytes], self._git.stdout)
        requests.write(f"{blob}\n".encode())
        requests.flush()
        size = answers.readline().rpartition(b" ")[2].strip()
        if not size.isdigit():
            raise UserError(f"git cannot read its object {blob}; see `git fsck`")
        return answers.read(int(size) + 1)[:-1]


_READERS = weakref.WeakValueDictionary[Path, _Blobs]()


def _blobs() -> _Blobs:
    """Share one process among a project's revisions, of which there may be hundreds."""
    folder = HERE.resolve()
    return _READERS.get(folder) or _READERS.setdefault(folder, _Blobs())


def _end(process: Popen[bytes]) -> None:
    with process:  # a forked worker may hold its input open
        process.kill()


def _commit(name: str) -> str:
    for spelling in (name, f"origin/{name}"):
        query = "--verify", "--quiet", "--end-of-options", f"{spelling}^{{commit}}"
        if commit := ask_git(HERE, "rev-parse", *query):
            return commit
    by_start = {each.start: each.commit for each in experiments() if each.name == name}
    if commit := by_start.get(git(HERE, "rev-parse", "HEAD")):
        return commit
    if len(by_start) == 1:
        return by_start.popitem()[1]
    if by_start:
        commits = listed(commit[:7] for commit in by_start.values())
        raise UserError(f"{name}: several experiments have this name; name one of {commits}")
    hint = suggest(name, (ref.rpartition("/")[2] for ref in _refs()))
    if git(HERE, "rev-parse", "--is-shallow-repository") == "true":
        hint = f"; this clone is shallow, so try `git fetch origin {name}:{name}`"
    raise UserError(f"{name}: there is no such commit, branch or experiment{hint}")
