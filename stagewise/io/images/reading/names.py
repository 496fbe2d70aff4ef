"""What the name of a file or an array says: whether it is a mask, and of which picture."""

import re
from collections.abc import Iterable, Sequence
from unicodedata import normalize

from stagewise.io.images.reading.files import Source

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
