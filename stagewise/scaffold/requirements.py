"""The versions that stagewise is running with, as requirements for a new project."""

from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from stagewise.core.console import UserError

PLATFORM_MARKERS = ("platform", "os_name")


def pinned_requirements(extra: str = "") -> str:
    """Pin what is installed. Packages for one platform are left to pip, so the list suits any."""
    pins: dict[str, str] = {}
    waiting = [Requirement(f"stagewise[{extra}]")]
    while waiting:
        parent = waiting.pop()
        for requirement in map(Requirement, metadata.requires(parent.name) or []):
            name = canonicalize_name(requirement.name)
            if name not in pins and _applies(requirement, parent.extras):
                pins[name] = _version(name).partition("+")[0]  # 2.13.0+cpu is on no index
                waiting.append(requirement)
    return "".join(f"{name}=={version}\n" for name, version in sorted(pins.items()))


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        raise UserError(
            f"this project needs the {package} package: pip install {package}"
        ) from None


def _applies(requirement: Requirement, extras: set[str]) -> bool:
    marker = requirement.marker
    if marker is None:
        return True
    portable = not any(word in str(marker) for word in PLATFORM_MARKERS)
    return portable and any(marker.evaluate({"extra": extra}) for extra in ["", *extras])
