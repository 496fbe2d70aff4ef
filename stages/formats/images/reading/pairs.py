"""Which file or array is the mask of which picture, by their names."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from stages.console import UserError, counted, listed
from stages.formats.images.reading.files import LOSSLESS, LOSSY, Source

MASK = re.compile(
    "(mask|label|annotation|annot|ann|segmentation|seg|target|gt|groundtruth|ground|truth|lbl)s?"
)
PICTURE = re.compile("(image|img|picture|photo|input|raw|volume)s?")
WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W_]|/")
OF_ARRAYS = {"x": "image", "y": "mask", "data": "image"}  # which mean this only inside a file
WAY_OUT = "or say which is which in convert.images and convert.masks"

Group = list[Source]


@dataclass(frozen=True)
class Pair:
    name: str  # the picture's, without folders such as images/
    picture: Source
    mask: Source


def pair_up(found: Sequence[Source], images: str | None, masks: str | None) -> list[Pair]:
    """Pair by the user's two patterns or, without them, by what the names have in common."""
    if bool(images) != bool(masks):
        raise UserError("give both convert.images and convert.masks, or neither")
    groups = _by_patterns(found, images, masks) if images and masks else _by_names(found)
    if odd := [it for it in groups if len(it) != 2]:
        group, more = odd[0], f", as {counted(len(odd) - 1, 'other')} too" * (len(odd) > 1)
        if len(group) > 2:
            raise UserError(f"{listed(map(str, group))}: go by one name; rename them, {WAY_OUT}")
        is_mask = _matched(masks, group[0]) is not None if masks else _rank(group[0])[0] > 0
        lack = "picture" if is_mask else "mask"
        raise UserError(f"{group[0]}: has no {lack}{more}; add one, move it away, {WAY_OUT}")
    for picture, mask in [] if masks else groups:
        if _rank(picture) == _rank(mask):
            raise UserError(f"{picture} and {mask}: put `mask` into the name of one, {WAY_OUT}")
    names = own_names([picture for picture, _ in groups])
    return [Pair(name, *group) for name, group in zip(names, groups, strict=True)]


def without_masks(found: Sequence[Source]) -> list[Source]:
    """Leave out what is plainly the mask of another of them."""
    masks = {it[1] for it in _by_names(found) if len(it) == 2 and _rank(it[0]) < _rank(it[1])}
    return [it for it in found if it not in masks]


def _by_names(found: Sequence[Source]) -> list[Group]:
    """Group by the whole path or, where the folders are named unlike, by fewer of its parts."""

    def key(source: Source, kept: Callable[[int, list[str]], bool]) -> Hashable:
        parts = [it.split() for it in " ".join(_words(source)).split("/")]
        words = (word for n, part in enumerate(parts[::-1]) if kept(n, part) for word in part)
        return tuple(it for it in words if not (MASK.fullmatch(it) or PICTURE.fullmatch(it)))

    def grouped(kept: Callable[[int, list[str]], bool]) -> list[Group]:
        groups = defaultdict(list)
        for source in found:
            groups[key(source, kept)].append(source)
        return [sorted(it, key=_rank) for it in groups.values()]

    depth = max(it.name.count("/") for it in found)
    rules: list[Callable[[int, list[str]], bool]] = [lambda *_: True]
    rules += [lambda n, _, skipped=it: n != skipped for it in range(1, depth + 1)]  # type: ignore[misc]
    ways = [grouped(rule) for rule in (*rules, lambda n, _: n == 0)]
    return max(ways, key=lambda way: sum(len(g) == 2 and _rank(g[0]) < _rank(g[1]) for g in way))


def _by_patterns(found: Sequence[Source], images: str, masks: str) -> list[Group]:
    groups: dict[str, list[Group]] = defaultdict(lambda: [[], []])
    for source in found:
        for side, pattern in ((1, masks), (0, images)):  # *.png fits *_mask.png too
            if (name := _matched(pattern, source)) is not None:
                groups[name][side].append(source)
                break
    for side, (key, pattern) in enumerate((("images", images), ("masks", masks))):
        if not any(it[side] for it in groups.values()):
            there = listed(map(str, found))
            raise UserError(f"convert.{key}: {pattern!r} fits none of {there}")
    return [(a + b) if a and b else (a + b)[:1] for a, b in groups.values()]


def _matched(pattern: str, source: Source) -> str | None:
    """Give what is left of a name around the pattern and in its stars, if it fits."""
    inner = re.escape(pattern.strip("/").removeprefix("./")).replace(r"\*", "([^/]*)")
    for name in (source.name, source.name + source.path.suffix):
        if fit := re.fullmatch(f"(.*/)?{inner}(?:/(.*))?", name):
            return "".join(filter(None, fit.groups()))
    return None


def _words(source: Source) -> list[str]:
    file = source.name.removesuffix(source.key)
    of_file, of_key = ([it.lower() for it in WORD.findall(part)] for part in (file, source.key))
    return of_file + [OF_ARRAYS.get(it, it) for it in of_key]


def _rank(source: Source) -> tuple[int, int]:
    """Rank by how much it looks like a mask: by its words, and then by its format."""
    words, suffix = _words(source), source.path.suffix.lower()
    score = sum(bool(MASK.fullmatch(it)) - bool(PICTURE.fullmatch(it)) for it in words)
    return score, (suffix in LOSSLESS) - (suffix in LOSSY)


def _own_parts(source: Source) -> list[str]:
    parts = [*source.name.removesuffix(source.key).split("/"), *source.key.split("/")]
    return [it for it in parts if it and not PICTURE.fullmatch(it.lower())]


def own_names(found: Sequence[Source]) -> list[str]:
    """Name pictures without folders such as images/, unless those tell them apart."""
    names = ["/".join(_own_parts(it)) for it in found]
    return names if len({*names, ""}) > len(names) else [it.name for it in found]
