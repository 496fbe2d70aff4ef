"""Which file or array is the mask of which picture, by the words in their names or by patterns."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from unicodedata import normalize

import numpy as np

from stagewise.core.console import UserError, listed, progress
from stagewise.io.images.files import Source, open_each, open_groups
from stagewise.io.images.stacks import Stack, paired_layouts

MASK = re.compile("(mask|label|ann(o|ot|otation)?|seg(mentation)?|target|gt|truth|lbl)s?")
PICTURE = re.compile("(image|img|picture|photo|input|raw|volume)s?")
SUFFIX = re.compile("ome|jpe?g|png|tiff?")  # as in a.jpg.png
WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W_]")
OF_ARRAYS = {"x": "image", "y": "mask", "data": "image"}  # which mean this only for an array

WAY_OUT = "or say which is which in convert.images and convert.masks"
PLAIN = 0.5  # the least share of a mask's pixels that equal the next one

Group = list[Source]  # that go by one name; in a pair, the mask comes second
Match = tuple[str, ...]  # what stands before a pattern, in each of its stars, and after it


@dataclass(frozen=True)
class Pair:
    name: str  # the picture's, without folders such as images/
    picture: Source
    mask: Source


def pair_up(sources: Sequence[Source], images: str | None, masks: str | None) -> list[Pair]:
    """Pair by the user's two patterns or, without them, by what the names have in common."""
    if bool(images) != bool(masks):
        raise UserError("give both convert.images and convert.masks, or neither")
    groups = _by_patterns(sources, images, masks) if images and masks else _by_names(sources)
    if unpaired := [group for group in groups if len(group) != 2]:
        raise UserError(_why_unpaired(unpaired, masks))
    names = short_names([picture for picture, _ in groups])
    return [Pair(name, *group) for name, group in zip(names, groups, strict=True)]


def _why_unpaired(unpaired: Sequence[Group], masks: str | None) -> str:
    if len(unpaired[0]) > 2:
        return f"{listed(map(str, unpaired[0]))}: go by one name; rename them, {WAY_OUT}"
    (source,) = unpaired[0]
    is_mask = _match(masks, source) if masks else _mask_score(_name_parts(source)) > 0
    partner = "picture" if is_mask else "mask"
    in_all = f" ({len(unpaired):,} files lack a partner)" if len(unpaired) > 1 else ""
    return f"{source}: has no {partner}{in_all}; add one, move it away, {WAY_OUT}"


def open_pairs(pairs: Sequence[Pair], label: str) -> Iterator[tuple[str, Stack, Stack]]:
    """Open the pictures and the masks of each name, in layouts that fit one another."""
    opened = open_groups((pair.picture, pair.mask) for pair in pairs)
    for pair, stacks in zip(pairs, progress(opened, label, len(pairs), "pair"), strict=True):
        yield pair.name, *paired_layouts(*stacks)


def without_masks(sources: Sequence[Source]) -> list[Source]:
    """Leave out what is named as the mask of another source, and looks like one."""
    named = [group[1] for group in _by_names(sources) if len(group) == 2]
    shares = map(_plainness, open_each(named))
    masks = {source for source, share in zip(named, shares, strict=True) if share > PLAIN}
    return [source for source in sources if source not in masks]


def short_names(pictures: Sequence[Source]) -> list[str]:
    """Name pictures without folders such as images/, unless those tell them apart."""
    names = []
    for picture in pictures:
        parts = [part for part in picture.name.split("/") if not PICTURE.fullmatch(part.lower())]
        names.append("/".join(parts))
    if all(names) and len(set(names)) == len(names):
        return names
    return [picture.name for picture in pictures]


def _by_names(sources: Sequence[Source]) -> list[Group]:
    """Group by the words of the names, in the strictest way that pairs the most."""
    parts = {source: _name_parts(source) for source in sources}
    scores = {source: _mask_score(parts[source]) for source in sources}

    def by_words(source: Source) -> Hashable:
        return _shared_words(chain(*parts[source]))

    def by_words_and_file(source: Source) -> Hashable:
        return by_words(source), source.name.rpartition("/")[2]

    def by_words_outside(level: int, source: Source) -> Hashable:
        return _shared_words(chain(*parts[source][:level], *parts[source][level + 1 :]))

    def grouped(key: Callable[[Source], Hashable]) -> list[Group]:
        groups = defaultdict(list)
        for source in sources:
            groups[key(source)].append(source)
        for group in groups.values():
            group.sort(key=lambda source: (scores[source], source.path.suffix))
        return list(groups.values())

    groupings = [grouped(by_words_and_file), grouped(by_words)]
    # One folder may be named freely, as rgb/ is, if it stands beside one for masks.
    for level in range(1, max(map(len, parts.values()))):
        grouping = []
        for group in grouped(partial(by_words_outside, level)):
            is_pair = len(group) == 2 and scores[group[0]] < scores[group[1]]
            folder_words = chain(*parts[group[-1]][level : level + 1])
            if is_pair and any(map(MASK.fullmatch, folder_words)):
                grouping.append(group)
            else:
                grouping += [[source] for source in group]
        groupings.append(grouping)

    best = max(groupings, key=_count_pairs)
    pairs = [group for group in best if len(group) == 2]
    _put_plainer_second([pair for pair in pairs if scores[pair[0]] == scores[pair[1]]])
    return best


def _count_pairs(groups: Iterable[Group]) -> int:
    return sum(len(group) == 2 for group in groups)


def _put_plainer_second(pairs: Sequence[Group]) -> None:
    """Where only the suffixes differ, take the mask to be the plainer of the first such pair."""
    is_swapped: dict[tuple[str, ...], bool] = {}
    for pair in pairs:
        suffixes = tuple(source.path.suffix for source in pair)
        if suffixes not in is_swapped:
            first, second = map(_plainness, open_each(pair))
            is_swapped[suffixes] = first > second
        if is_swapped[suffixes]:
            pair.reverse()


def _plainness(stack: Stack) -> float:
    """Measure the share of the first picture's pixels that equal the next pixel."""
    pixels = next(stack.layouts()[0].raw()).ravel()
    return float(np.mean(pixels[1:] == pixels[:-1])) if pixels.size > 1 else 0


def _words(text: str) -> list[str]:
    text = re.sub(r"(?i)ground[\W_]?truth", "_gt_", normalize("NFC", text))
    return [word.lower() for word in WORD.findall(text)]


def _name_parts(source: Source) -> list[list[str]]:
    """List the words of each part of the name, from the last part to the first."""
    parts = [_words(part) for part in reversed(source.name.split("/"))]
    array_parts = 1 + source.key.count("/") if source.key else int(source.path.suffix == ".npy")
    for words in parts[:array_parts]:
        if not any(map(str.isdigit, words)):  # as x and y are places in tile_x3_y4
            words[:] = [OF_ARRAYS.get(word, word) for word in words]
    return parts


def _mask_score(parts: list[list[str]]) -> int:
    """Count the words that say mask, less those that say picture."""
    return sum(bool(MASK.fullmatch(word)) - bool(PICTURE.fullmatch(word)) for word in chain(*parts))


def _shared_words(words: Iterable[str]) -> tuple[str, ...]:
    """Keep the words that a picture and its mask both have, and numbers without padding."""
    shared = []
    for word in words:
        if word.isdigit():
            shared.append(word.lstrip("0"))
        elif not any(kind.fullmatch(word) for kind in (MASK, PICTURE, SUFFIX)):
            shared.append(word)
    return tuple(shared)


# What a picture and its mask may have in common beside the patterns, the strictest first.
MATCH_KEYS: list[Callable[[Match], Hashable]] = [
    "".join,
    lambda match: "".join(match[1:]),  # in any folder
    lambda match: match[1],  # only the first star
    lambda match: _shared_words(_words("/".join(match))),
]


def _by_patterns(sources: Sequence[Source], images: str, masks: str) -> list[Group]:
    """Group by as much of what the patterns leave of the names as pairs the most."""
    of_images, of_masks = dict[Source, Match](), dict[Source, Match]()
    for source in sources:
        if match := _match(masks, source):  # first, as *.png fits *_mask.png too
            of_masks[source] = match
        elif match := _match(images, source):
            of_images[source] = match
    for name, pattern, matches in (("images", images, of_images), ("masks", masks, of_masks)):
        if not matches:
            raise UserError(f"convert.{name}: {pattern!r} fits none of {listed(map(str, sources))}")

    groupings = []
    for key in MATCH_KEYS:
        groups = defaultdict(list)
        for source, match in (of_images | of_masks).items():
            groups[key(match)].append(source)
        grouping = []
        for group in groups.values():
            has_both_kinds = group[0] in of_images and group[-1] in of_masks
            grouping.append(group if has_both_kinds else group[:1])
        groupings.append(grouping)
    return max(groupings, key=_count_pairs)


def _match(pattern: str, source: Source) -> Match:
    """Fit a pattern to a name, with or without its suffix. The result is empty if it misfits."""
    inner = re.escape(pattern.strip("/").removeprefix("./")).replace(r"\*", "([^/]*)")
    for name in (source.name, source.name + source.path.suffix):
        if fit := re.fullmatch(f"(.*/)?{inner}(?:/(.*))?", name):
            return fit.groups("")
    return ()
