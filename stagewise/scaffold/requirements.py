"""A project's requirements.txt: its wheel, and the versions that stagewise is running with."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from stagewise.core.console import UserError
from stagewise.pipeline.pins import REQUIREMENTS, parse_requirements
from stagewise.scaffold.blocks import with_block, without_block
from stagewise.scaffold.wheel import WHEEL, installed_stagewise

PLATFORM_MARKERS = ("platform", "os_name")


def with_requirements(text: str, extras: Iterable[str] = ()) -> str:
    """Write stagewise's block into the text of a requirements.txt. The user's own pins win."""
    needed = needed_packages(*extras)
    pins = {name: _installed_version(name) for name in needed}
    requirements, _ = parse_requirements(without_block(text))
    for requirement in requirements:
        if requirement.url or _exact_version(requirement):
            pins.pop(canonicalize_name(requirement.name), None)
    lines = [f"{name}=={version}\n" for name, version in sorted(pins.items())]
    if not any(requirement.name == "stagewise" for requirement in requirements):
        lines.insert(0, f"./{WHEEL}\n")
    return with_block(text, "".join(lines))


def requirement_conflicts(text: str, extras: Iterable[str] = ()) -> list[str]:
    """Describe each of the user's own lines that pip could not install beside stagewise's."""
    text = without_block(text)
    if re.search(r"^[^#\n]*--(require-)?hash", text, re.MULTILINE):
        return [f"{REQUIREMENTS} gives hashes, which pip would then demand of every line"]
    needed, conflicts = needed_packages(*extras), []
    for requirement in parse_requirements(text)[0]:
        name = canonicalize_name(requirement.name)
        if name not in needed:
            continue
        if version := _exact_version(requirement):
            if not needed[name].contains(version, prereleases=True):
                conflicts.append(
                    f"{REQUIREMENTS} has {requirement}, and stagewise needs {name}{needed[name]}"
                )
        elif not requirement.specifier.contains(pin := _installed_version(name), prereleases=True):
            conflicts.append(f"{REQUIREMENTS} has {requirement}, and stagewise pins {name}=={pin}")
    return conflicts


@cache
def needed_packages(*extras: str) -> Mapping[str, SpecifierSet]:
    """Find all that stagewise needs, directly or through others, with the versions that will do.

    Packages for one platform are left to pip, so that the list suits any.
    """
    needed: dict[str, SpecifierSet] = defaultdict(SpecifierSet)
    waiting, seen = [Requirement(f"stagewise[{','.join(extras)}]")], set()
    while waiting:
        parent = waiting.pop()
        for requirement in map(Requirement, _distribution(parent.name).requires or []):
            if not _applies(requirement, parent.extras):
                continue
            name = canonicalize_name(requirement.name)
            needed[name] &= requirement.specifier
            if (name, *sorted(requirement.extras)) not in seen:
                seen.add((name, *sorted(requirement.extras)))
                waiting.append(requirement)
    return dict(needed)


def _applies(requirement: Requirement, extras: set[str]) -> bool:
    marker = requirement.marker
    if marker is None:
        return True
    is_portable = not any(word in str(marker) for word in PLATFORM_MARKERS)
    return is_portable and any(marker.evaluate({"extra": extra}) for extra in ["", *extras])


def _exact_version(requirement: Requirement) -> str | None:
    for clause in requirement.specifier:
        if clause.operator == "==" and not clause.version.endswith("*"):
            return clause.version
    return None


@cache
def _installed_version(package: str) -> str:
    return _distribution(package).version.partition("+")[0]  # 2.13.0+cpu is on no index


def _distribution(package: str) -> metadata.Distribution:
    if package == "stagewise":
        return installed_stagewise()
    try:
        return metadata.distribution(package)
    except metadata.PackageNotFoundError:
        message = f"this project needs the {package} package: pip install {package}"
        raise UserError(message) from None
