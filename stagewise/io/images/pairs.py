"""What the name of a file or an array says: whether it is a mask, and of which picture."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from unicodedata import normalize

import numpy as np

from stagewise.core.console import UserError, listed, progress
from stagewise.io.images.files import Source, each_opened
from stagewise.io.images.stacks import Stack, paired_layouts

MASK = re.compile("(mask|label|ann(o|ot|otation)?|seg(mentation)?|target|gt|truth|lbl)s?")
PICTURE = re.compile("(image|img|picture|photo|input|raw|volume)s?")
SUFFIX = re.compile("ome|jpe?g|png|tiff?")  # as in a.jpg.png
WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W_]")
OF_ARRAYS = {"x": "image", "y": "mask", "data": "image"}  # which mean this only for an array


def words_in(text: str) -> list[str]:
    text = re.sub(r"(?i)ground[\W_]?truth", "_gt_", normalize("NFC", text))
    return [it.lower() for it in WORD.findall(text)]


def parts_of(source: Source) -> list[list[str]]:
    """List the words of each part of the name, from the last part to the first."""
    parts = [words_in(it) for it in reversed(source.name.split("/"))]
    arrays = 1 + source.key.count("/") if source.key else int(source.path.suffix == ".npy")
    for words in parts[:arrays]:
        if not any(map(str.isdigit, words)):  # as x and y are places in tile_x3_y4
            words[:] = (OF_ARRAYS.get(it, it) for it in words)
    return parts


def mask_score(words: Iterable[str]) -> int:
    return sum(bool(MASK.fullmatch(it)) - bool(PICTURE.fullmatch(it)) for it in words)


def shared_words(words: Iterable[str]) -> tuple[str, ...]:
    """Keep the words that a picture and its mask both have, and numbers without padding."""
    kept = (it for it in words if not any(kind.fullmatch(it) for kind in (MASK, PICTURE, SUFFIX)))
    return tuple(it.lstrip("0") if it.isdigit() else it for it in kept)


def around(pattern: str, source: Source) -> tuple[str, ...]:
    """Give what stands before the pattern, in its stars and after it, or nothing if it misfits."""
    inner = re.escape(pattern.strip("/").removeprefix("./")).replace(r"\*", "([^/]*)")
    for name in (source.name, source.name + source.path.suffix):
        if fit := re.fullmatch(f"(.*/)?{inner}(?:/(.*))?", name):
            return fit.groups("")
    return ()


def own_names(found: Sequence[Source]) -> list[str]:
    """Name pictures without folders such as images/, unless those tell them apart."""
    parts = (it.name.split("/") for it in found)
    names = ["/".join(it for it in own if not PICTURE.fullmatch(it.lower())) for own in parts]
    return names if len({*names, ""}) > len(names) else [it.name for it in found]


WAY_OUT = "or say which is which in convert.images and convert.masks"
PLAIN = 0.5  # the least share of a mask's pixels that equal the next one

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
        is_mask = around(masks, group[0]) if masks else _score(group[0]) > 0
        lack = "picture" if is_mask else "mask"
        raise UserError(f"{group[0]}: has no {lack}{more}; add one, move it away, {WAY_OUT}")
    own = own_names([picture for picture, _ in groups])
    return [Pair(name, *group) for name, group in zip(own, groups, strict=True)]


def opened_pairs(pairs: Sequence[Pair], label: str) -> Iterator[tuple[str, Stack, Stack]]:
    """Open the pictures and the masks of each name, in layouts that fit one another."""
    opened = progress(each_opened((it.picture, it.mask) for it in pairs), label, len(pairs), "pair")
    for pair, stacks in zip(pairs, opened, strict=True):
        yield pair.name, *paired_layouts(*stacks)


def without_masks(found: Sequence[Source]) -> list[Source]:
    """Leave out what is named as the mask of another of them, and looks like one."""
    named = [it[1] for it in _by_names(found) if len(it) == 2]
    masks = {it for it, share in zip(named, _plainness(named), strict=True) if share > PLAIN}
    return [it for it in found if it not in masks]


def _by_names(found: Sequence[Source]) -> list[Group]:
    """Group in the strictest way that pairs the most. In each pair, the mask comes second."""
    parts = {it: parts_of(it) for it in found}
    scores = {it: mask_score(chain(*own)) for it, own in parts.items()}

    def shared(source: Source, without: int = -1) -> Hashable:
        return shared_words(chain(*(it for n, it in enumerate(parts[source]) if n != without)))

    def grouped(key: Callable[[Source], Hashable]) -> list[Group]:
        groups = defaultdict(list)
        for source in found:
            groups[key(source)].append(source)
        return [sorted(it, key=lambda it: (scores[it], it.path.suffix)) for it in groups.values()]

    ways = [grouped(lambda it: (shared(it), it.name.rpartition("/")[2])), grouped(shared)]
    # One folder may be named freely, as rgb/ is, if it stands beside one for masks.
    for level in range(1, max(map(len, parts.values()))):
        ways.append([])
        for group in grouped(lambda it: shared(it, level)):  # noqa: B023
            words = parts[group[-1]][level : level + 1]
            is_pair = len(group) == 2 and scores[group[0]] < scores[group[1]]
            is_pair &= any(map(MASK.fullmatch, chain(*words)))
            ways[-1] += [group] if is_pair else [[it] for it in group]
    best = max(ways, key=lambda way: sum(len(it) == 2 for it in way))
    _put_masks_second([it for it in best if len(it) == 2 and scores[it[0]] == scores[it[1]]])
    return best


def _put_masks_second(pairs: Sequence[Group]) -> None:
    """Where only the suffixes differ, take the mask to be the plainer of the first such pair."""
    swapped: dict[tuple[str, ...], bool] = {}
    for pair in pairs:
        if (suffixes := tuple(it.path.suffix for it in pair)) not in swapped:
            first, second = _plainness(pair)
            swapped[suffixes] = first > second
        if swapped[suffixes]:
            pair.reverse()


def _plainness(found: Iterable[Source]) -> Iterator[float]:
    with closing(each_opened([it] for it in found)) as opened:
        for (stack,) in opened:
            pixels = next(stack.layouts()[0].raw())
            yield (
                float(np.mean(pixels.ravel()[1:] == pixels.ravel()[:-1])) if pixels.size > 1 else 0
            )


def _score(source: Source) -> int:
    return mask_score(chain(*parts_of(source)))


def _by_patterns(found: Sequence[Source], images: str, masks: str) -> list[Group]:
    """Group by as much of what the patterns leave of the names as pairs the most."""
    of_masks = {it: rest for it in found if (rest := around(masks, it))}
    others = (it for it in found if it not in of_masks)  # as *.png fits *_mask.png too
    of_images = {it: rest for it in others if (rest := around(images, it))}
    for key, pattern, fits in (("images", images, of_images), ("masks", masks, of_masks)):
        if not fits:
            raise UserError(f"convert.{key}: {pattern!r} fits none of {listed(map(str, found))}")
    keys: list[Callable[[tuple[str, ...]], Hashable]] = [
        "".join,
        lambda rest: "".join(rest[1:]),
        lambda rest: rest[1],
        lambda rest: shared_words(words_in("/".join(rest))),
    ]
    ways = []
    for key_of in keys:
        groups: dict[Hashable, tuple[Group, Group]] = defaultdict(lambda: ([], []))
        for source, rest in (of_images | of_masks).items():
            groups[key_of(rest)][source in of_masks].append(source)
        ways.append([a + b if a and b else (a + b)[:1] for a, b in groups.values()])
    return max(ways, key=lambda way: sum(len(it) == 2 for it in way))
