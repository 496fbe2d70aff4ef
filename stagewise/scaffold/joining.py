"""Fitting a stock project into a folder that has files, of which none is overwritten or hidden."""

import os
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagewise.core.console import UserError, explaining, listed
from stagewise.core.dvc_yaml import PARAMS, PIPELINE, overlap, parse_yaml, stages_around
from stagewise.core.params import START_OF_PARAMS
from stagewise.core.project import STAGES
from stagewise.pipeline.pins import REQUIREMENTS, VENDOR
from stagewise.scaffold import stock
from stagewise.scaffold.blocks import appended, block_of, with_block, with_endings_of
from stagewise.scaffold.repository import Place, unfit_dvc_settings
from stagewise.scaffold.requirements import requirement_conflicts, with_requirements
from stagewise.scaffold.wheel import WHEEL

# Stagewise adds lines to these, and takes any DVC set-up as it is.
SHARED = PIPELINE.name, PARAMS.name, REQUIREMENTS.name, ".gitignore", ".gitattributes", ".dvcignore"
DVC_SETUP = ".dvc/config", ".dvc/.gitignore"
# Make and GitHub would prefer one of these files to the other.
NAMESAKES = {"Makefile": ("[Mm]akefile", "GNUmakefile"), "README.md": ("README*", "[Rr]eadme*")}
OTHER_CHECKPOINTS = "stagewise_checkpoints"
STAGES_LINE = re.compile(r"^stages:[ \t]*(#.*)?\r?\n", re.MULTILINE)
FIRST_KEY = re.compile(r"^( *)[^\s#]", re.MULTILINE)


def taken_names(place: Place) -> list[str]:
    """List the keys of `stock.OTHER_NAMES` for which the folder has a file of its own."""
    taken = []
    for name in stock.OTHER_NAMES:
        if any(list(place.project.glob(pattern)) for pattern in NAMESAKES.get(name, [name])):
            taken.append(name)
    return taken


def has_checkpoints(project: Path) -> bool:
    """Tell whether the folder keeps checkpoints of its own where stagewise would keep its."""
    folder = Path("checkpoints")
    stages = stages_around(project)[1].values() if (project / PIPELINE).is_file() else []
    is_output = any(overlap(folder, path) for stage in stages for path in stage.outs)
    return is_output or (project / folder).exists() or (project / f"{folder}.dvc").exists()


@dataclass(frozen=True)
class Joining:
    """A stock project's files, and the place where they are to go."""

    place: Place
    files: Mapping[str, str]
    extras: Collection[str]
    inputs: Collection[Path]  # that the parameters name, from the project's folder
    data_link: Path | None  # the task's .dvcignore hides files under each name that starts so

    @property
    def project(self) -> Path:
        return self.place.project

    def conflicts(self) -> list[str]:
        """Describe all that keeps the project from joining the folder."""
        if conflicts := list(self._blocked_paths()):
            return conflicts
        conflicts += self._path_conflicts()
        conflicts += self._pipeline_conflicts()
        conflicts += self._parameter_conflicts()
        conflicts += unfit_dvc_settings(self.project)
        conflicts += requirement_conflicts(self._existing(REQUIREMENTS.name), self.extras)
        return conflicts

    def merged_files(self) -> dict[str, str]:
        """Give the text of each file to write. This asks git, so the repository must exist."""
        files = dict(self.files)
        if dvc_root := self.place.dvc_root:
            for name in DVC_SETUP:
                if dvc_root != self.project or (dvc_root / name).exists():
                    del files[name]
        files[PIPELINE.name] = self._pipeline()
        if existing := self._existing(PARAMS.name):
            files[PARAMS.name] = appended(existing, f"{START_OF_PARAMS}\n{files[PARAMS.name]}")
        files[REQUIREMENTS.name] = with_requirements(self._existing(REQUIREMENTS.name), self.extras)
        files[".dvcignore"] = appended(self._existing(".dvcignore"), files[".dvcignore"])
        files[".gitignore"] = self._gitignore()
        if any(path.name != ".git" for path in self.project.iterdir()):
            files[".gitattributes"] = self._gitattributes()
        return files

    def _existing(self, name: str) -> str:
        """Read a shared file, with its line endings as they are."""
        if not (path := self.project / name).exists():
            return ""
        with explaining(path, "is not UTF-8, so lines cannot be added to it", UnicodeDecodeError):
            return path.read_bytes().decode()

    def _existing_tree(self, name: str) -> dict[str, Any]:
        tree = parse_yaml(self._existing(name), name) or {}
        if not isinstance(tree, dict):
            raise UserError(f"{self.project / name}: expected `key: value` lines")
        return tree

    def _written_paths(self) -> list[Path]:
        """List what `init` or a stage writes anew."""
        names = [name for name in self.files if name not in (*SHARED, *DVC_SETUP)]
        return [*map(Path, names), WHEEL, *stock.outputs_of(self.files[PIPELINE.name])]

    def _blocked_paths(self) -> Iterator[str]:
        """Find the links and files that stand where git and DVC need a real file or folder."""
        for name in SHARED:
            path = self.project / name
            if path.is_symlink() or path.is_dir():
                yield f"{name} is no plain file, and stagewise would add lines to it"
        folders = {folder for path in self._written_paths() for folder in path.parents[:-1]}
        for folder in sorted(folders):
            path = self.place.path(folder)
            if path.is_symlink() or path.is_file():
                yield f"{folder} is a link or a file, and stagewise needs a folder of that name"

    def _path_conflicts(self) -> Iterator[str]:
        outputs = stock.outputs_of(self.files[PIPELINE.name])
        written = self._written_paths()
        # A stage would read whatever is in a folder that is meant to start empty.
        empty = [path.parent for path in written if path.name == ".gitkeep"]
        reserved = [STAGES, *(folder for folder in empty if folder not in self.inputs)]
        for path in [*reserved, *written]:
            if os.path.lexists(self.place.path(path)) and not set(path.parents) & set(reserved):
                fate = (
                    "`dvc repro` would replace it"
                    if path in outputs
                    else "stagewise needs the name"
                )
                yield f"{path} exists already, and {fate}"

        folders = {folder for path in written for folder in path.parents[:-1]}
        for path in sorted({*folders, *written}):
            if self.place.path(f"{path}.dvc").is_file():
                yield f"{path}.dvc has DVC keep all of {path}, where stagewise would write"

        for path in self.inputs:
            if clashing := [str(output) for output in outputs if overlap(path, output)]:
                yield f"the stages would read {path}, and also write {listed(clashing)}"

        for path in sorted(self.project.glob(f"{self.data_link}*")) if self.data_link else []:
            name = path.relative_to(self.project)
            if Path(str(name).removesuffix(".dvc")) not in self.inputs:
                yield f"{name} exists already, and stagewise keeps such names for links to data"

    def _pipeline_conflicts(self) -> Iterator[str]:
        if not (existing := self._existing_tree(PIPELINE.name)):
            return
        stock_stages = stock.stages_of(self.files[PIPELINE.name])
        same_names = [name for name in existing.get("stages") or {} if name in stock_stages]
        if same_names:
            yield f"{PIPELINE} has the stage {listed(same_names, most=10)} already"
        elif "stages" in existing and not STAGES_LINE.search(self._existing_pipeline()):
            yield f"{PIPELINE} does not have `stages:` on a line of its own"

        written = self._written_paths()
        outputs = stock.outputs_of(self.files[PIPELINE.name])
        for name, stage in stages_around(self.project)[1].items():
            paths = [out for out in stage.outs if any(overlap(out, path) for path in written)]
            paths += [dep for dep in stage.deps if any(overlap(dep, path) for path in outputs)]
            if paths:
                yield f"the stage {name} uses {listed(map(str, paths))}, which stagewise needs"

    def _parameter_conflicts(self) -> Iterator[str]:
        stock_keys = parse_yaml(self.files[PARAMS.name], PARAMS.name).keys()
        existing = self._existing_tree(PARAMS.name)
        if same_keys := [key for key in existing if key in stock_keys]:
            yield f"{PARAMS} has the key {listed(same_keys, most=10)} already"
        elif existing and not _can_continue(self._existing(PARAMS.name)):
            yield f"{PARAMS} is laid out so that keys cannot be added at its end"
        for variables in self._existing_tree(PIPELINE.name).get("vars") or []:
            if isinstance(variables, dict) and (same_keys := sorted(variables.keys() & stock_keys)):
                yield f"{PIPELINE} has {listed(same_keys)} among its vars, which {PARAMS} needs"

    def _existing_pipeline(self) -> str:
        return self._existing(PIPELINE.name).removeprefix("\N{BYTE ORDER MARK}")

    def _pipeline(self) -> str:
        """Insert the stock stages as text, so that every line of the user's stays as it is."""
        text = self.files[PIPELINE.name]
        if any((self.project / VENDOR).glob("*")):  # git may lack these, and the check needs all
            text = text.replace(f", {VENDOR}]", f", {WHEEL}]")
        existing, tree = self._existing_pipeline(), self._existing_tree(PIPELINE.name)
        if not existing:
            return text

        stages, _, last_lines = STAGES_LINE.split(text)[-1].rpartition("\n\n")
        if not STAGES_LINE.search(existing):
            existing = appended(existing, "stages:\n")
        start = next(STAGES_LINE.finditer(existing)).end()
        first_key = FIRST_KEY.search(existing, start)
        indent = (first_key and first_key[1]) or "  "
        stages = textwrap.indent(textwrap.dedent(stages), indent) + "\n\n"
        existing = existing[:start] + with_endings_of(existing, stages) + existing[start:]
        # The plots and the artifacts are a convenience, and give way to the user's own.
        optional = [line for line in last_lines.splitlines() if line.partition(":")[0] not in tree]
        return appended(existing, "".join(f"{line}\n" for line in optional))

    def _gitignore(self) -> str:
        """Add stagewise's rules, so that git treats each of the user's files as it did before."""
        text = self._existing(".gitignore")
        if not any((self.project / "data").glob("*")) or self.place.ignores("data"):
            text = appended(text, stock.IGNORED_DATA)

        # Git does not look into an ignored folder, whatever the rules say of the files in it.
        outputs = stock.tracked_outputs(self.files[PIPELINE.name])
        for folder in sorted({VENDOR.name, *(pattern.split("/")[1] for pattern in outputs)}):
            if self.place.ignores(folder if (self.project / folder).exists() else f"{folder}/"):
                text = appended(text, f"/{folder}/*\n!/{folder}/\n")

        results = [name for name in stock.IGNORED_RESULTS if not (self.project / name).exists()]
        checkpoints = parse_yaml(self.files[PARAMS.name], PARAMS.name)["runtime"][
            "checkpoints_path"
        ]
        if checkpoints == OTHER_CHECKPOINTS:
            results.append(f"{OTHER_CHECKPOINTS}/")
        text = appended(text, stock.ignore_rules(results))
        return with_block(text, block_of(self.files[".gitignore"]) or "")

    def _gitattributes(self) -> str:
        """Keep the line endings of the files that stagewise brings and DVC hashes."""
        outputs = stock.tracked_outputs(self.files[PIPELINE.name])
        patterns = [f"/{STAGES}/**", f"/{VENDOR}/stagewise*"]
        patterns += [pattern for pattern in outputs if f"{pattern}/**" not in outputs]
        for name in (REQUIREMENTS.name, "prompt.txt"):
            if name in self.files and not (self.project / name).exists():
                patterns.append(f"/{name}")
        reason = self.files[".gitattributes"].splitlines(keepends=True)[0]
        rules = "".join(f"{pattern} -text\n" for pattern in patterns)
        return appended(self._existing(".gitattributes"), reason + rules)


def _can_continue(text: str) -> bool:
    """Tell whether a YAML file takes another key at its end, which one written as JSON does not."""
    try:
        parse_yaml(appended(text, "format_version: 2\n"), PARAMS.name)
    except UserError:
        return False
    return True
