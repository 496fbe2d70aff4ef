"""Which file or array is the mask of which picture, by their names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stages.console import UserError, listed, progress
from stages.formats.images.pixels.stacks import Stack, paired_layouts
from stages.formats.images.reading.files import LOSSLESS, LOSSY, Source, each_opened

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
        group, more = odd[0], f" ({len(odd):,} files lack a partner)" * (len(odd) > 1)
        if len(group) > 2:
            raise UserError(f"{listed(map(str, group))}: go by one name; rename them, {WAY_OUT}")
        is_mask = _matched(masks, group[0]) if masks else _rank(group[0])[0] > 0
        lack = "picture" if is_mask else "mask"
        raise UserError(f"{group[0]}: has no {lack}{more}; add one, move it away, {WAY_OUT}")
    for picture, mask in [] if masks else groups:
        if _rank(picture) == _rank(mask):
            raise UserError(f"{picture} and {mask}: put `mask` into the name of one, {WAY_OUT}")
    names = own_names([picture for picture, _ in groups])
    return [Pair(name, *group) for name, group in zip(names, groups, strict=True)]


def opened_pairs(pairs: Sequence[Pair], label: str) -> Iterator[tuple[str, Stack, Stack]]:
    """Open the pictures and the masks of each name, in layouts that fit one another."""
    opened = progress(each_opened((it.picture, it.mask) for it in pairs), label, len(pairs), "pair")
    for pair, stacks in zip(pairs, opened, strict=True):
        yield pair.name, *paired_layouts(*stacks)


def without_masks(found: Sequence[Source]) -> list[Source]:
    """Leave out what is plainly the mask of another of them."""
    masks = {it[1] for it in _by_names(found) if _is_pair(it)}
    return [it for it in found if it not in masks]


def _by_names(found: Sequence[Source]) -> list[Group]:
    """Group by the whole path or, if that pairs more, without one level of folders or any."""
    levels = set(range(1 + max(it.name.count("/") for it in found)))  # 0 is the name's last part
    words, ways = {it: " ".join(_words(it)).split("/")[::-1] for it in found}, []
    for kept in (levels, *(levels - {it} for it in levels - {0}), {0}):
        groups = defaultdict(list)
        for source, parts in words.items():
            own = " ".join(it for n, it in enumerate(parts) if n in kept).split()
            key = tuple(it for it in own if not (MASK.fullmatch(it) or PICTURE.fullmatch(it)))
            groups[key].append(source)
        ways.append([sorted(it, key=_rank) for it in groups.values()])
    return max(ways, key=lambda way: sum(map(_is_pair, way)))


def _is_pair(group: Group) -> bool:
    return len(group) == 2 and _rank(group[0]) < _rank(group[1])


def _by_patterns(found: Sequence[Source], images: str, masks: str) -> list[Group]:
    """Group by what the patterns leave of the names, with the folders before them or without."""
    of_masks = {it: rest for it in found if (rest := _matched(masks, it))}  # *.png may fit them too
    of_images = {it: rest for it in found if it not in of_masks and (rest := _matched(images, it))}
    for key, pattern, fits in (("images", images, of_images), ("masks", masks, of_masks)):
        if not fits:
            raise UserError(f"convert.{key}: {pattern!r} fits none of {listed(map(str, found))}")
    ways = []
    for start in (0, 1):
        groups: dict[str, tuple[Group, Group]] = defaultdict(lambda: ([], []))
        for source, rest in (of_images | of_masks).items():
            groups["".join(rest[start:])][source in of_masks].append(source)
        ways.append([a + b if a and b else (a + b)[:1] for a, b in groups.values()])
    return max(ways, key=lambda way: sum(len(it) == 2 for it in way))


def _matched(pattern: str, source: Source) -> tuple[str, ...]:
    """Give what stands before the pattern, in its stars and after it, or nothing if it misfits."""
    inner = re.escape(pattern.strip("/").removeprefix("./")).replace(r"\*", "([^/]*)")
    for name in (source.name, source.name + source.path.suffix):
        if fit := re.fullmatch(f"(.*/)?{inner}(?:/(.*))?", name):
            return fit.groups("")
    return ()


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
