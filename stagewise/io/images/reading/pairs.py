"""Which file or array is the mask of which picture."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain

import numpy as np

from stagewise.core.console import UserError, listed, progress
from stagewise.io.images.pixels.stacks import Stack, paired_layouts
from stagewise.io.images.reading import names
from stagewise.io.images.reading.files import Source, each_opened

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
        is_mask = names.around(masks, group[0]) if masks else _score(group[0]) > 0
        lack = "picture" if is_mask else "mask"
        raise UserError(f"{group[0]}: has no {lack}{more}; add one, move it away, {WAY_OUT}")
    own = names.own_names([picture for picture, _ in groups])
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
    parts = {it: names.parts_of(it) for it in found}
    scores = {it: names.mask_score(chain(*own)) for it, own in parts.items()}

    def shared(source: Source, without: int = -1) -> Hashable:
        return names.shared_words(
            chain(*(it for n, it in enumerate(parts[source]) if n != without))
        )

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
            is_pair &= any(map(names.MASK.fullmatch, chain(*words)))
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
    return names.mask_score(chain(*names.parts_of(source)))


def _by_patterns(found: Sequence[Source], images: str, masks: str) -> list[Group]:
    """Group by as much of what the patterns leave of the names as pairs the most."""
    of_masks = {it: rest for it in found if (rest := names.around(masks, it))}
    others = (it for it in found if it not in of_masks)  # as *.png fits *_mask.png too
    of_images = {it: rest for it in others if (rest := names.around(images, it))}
    for key, pattern, fits in (("images", images, of_images), ("masks", masks, of_masks)):
        if not fits:
            raise UserError(f"convert.{key}: {pattern!r} fits none of {listed(map(str, found))}")
    keys: list[Callable[[tuple[str, ...]], Hashable]] = [
        "".join,
        lambda rest: "".join(rest[1:]),
        lambda rest: rest[1],
        lambda rest: names.shared_words(names.words_in("/".join(rest))),
    ]
    ways = []
    for key_of in keys:
        groups: dict[Hashable, tuple[Group, Group]] = defaultdict(lambda: ([], []))
        for source, rest in (of_images | of_masks).items():
            groups[key_of(rest)][source in of_masks].append(source)
        ways.append([a + b if a and b else (a + b)[:1] for a, b in groups.values()])
    return max(ways, key=lambda way: sum(len(it) == 2 for it in way))
