"""What simulation codes call their arrays and axes."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

MAGNETIC = "b|bcc|bfield|magneticfield|cellcenteredb"
VECTORS = re.compile(f"{MAGNETIC}|a|e|j")
LINE = "(c|v|1d|grid|axis|coords?)?"
# Beside its own name, each role has these, in lower case and without separators, the best first.
ALIASES = {
    **{
        f"b{letter}": (f"({MAGNETIC})({letter}|x?{number})", f"b{letter}m")  # as Smilei's Bx_m
        for number, letter in enumerate("xyz", 1)
    },
    "br": ("br",),
    "psi": ("psi(rz)?",),
    **{f"a{letter}": (f"a({letter}|x{number})",) for number, letter in enumerate("xyz", 1)},
    "jz": (),
    **{letter: (f"({letter}|x{number}){LINE}",) for number, letter in enumerate("xyz", 1)},
    "r": (f"r{LINE}",),
    "time": ("t", "times", "@(time|t)"),
}
MAGNETIC_ROLES = "bx", "by", "bz", "br"
FLUX_ROLES = "psi", "az", "ay", "ax"
AXIS_ROLES = "x", "y", "z", "r"


def last_name(key: str) -> str:
    return key.rpartition("/")[2].strip().lower()


def group_of(key: str) -> str:
    return key.rpartition("/")[0]


def plain_name(key: str) -> str:
    """Spell a name without case or separators. A vector's component, as `B/x`, becomes `bx`."""
    group, name = (re.sub(r"[\s_-]", "", last_name(it)) for it in (group_of(key), key))
    return group + name if name in AXIS_ROLES and VECTORS.fullmatch(group) else name


@lru_cache(4096)
def roles_of(key: str) -> dict[str, int]:
    """List the roles that a name may stand for, each with a rank: 0 for the role's own name."""
    ranks = {
        role: rank
        for role, patterns in ALIASES.items()
        for rank, pattern in enumerate(patterns, 1)
        if re.fullmatch(pattern, plain_name(key))
    }
    return ranks | ({last_name(key): 0} if last_name(key) in ALIASES else {})


def axis_role(name: str, given: Mapping[str, str]) -> str:
    """Tell which of x, y, z, r and time an axis is, if any. `given` are the user's own names."""
    named = [role for role, key in given.items() if last_name(key) == last_name(name)]
    roles = [*named, *roles_of(last_name(name)), *roles_of(last_name(name).removeprefix("n"))]
    return next((role for role in roles if role in (*AXIS_ROLES, "time")), "")


def keys_called(name: str, keys: Iterable[str]) -> list[str]:
    """Find what the user means by a name: a whole path, its end, or either in another spelling."""
    keys, name = list(keys), name.strip("/")
    for spelling in (str, str.lower):
        whole = [key for key in keys if spelling(key) == spelling(name)]
        if found := whole or [key for key in keys if spelling(key).endswith(f"/{spelling(name)}")]:
            return found
    return [key for key in keys if plain_name(key) == plain_name(name)]
