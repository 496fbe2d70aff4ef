"""Pair each picture with its mask, work out the classes, and gather all in one HDF5 store."""

from stagewise import run
from stagewise.core import params
from stagewise.core.console import counted, listed, say
from stagewise.io.images.pairs import opened_pairs
from stagewise.tasks.masks.census import Census
from stagewise.tasks.masks.convert import Convert, find_pairs, labelled
from stagewise.tasks.masks.legend import find_legend
from stagewise.tasks.masks.store import PICTURES


def main() -> None:
    settings, census = params.load("convert", Convert), Census()
    for _, _, masks in opened_pairs(pairs := find_pairs(settings), "masks"):
        census.add(masks)
    legend = find_legend(census, settings.classes, settings.foreground, settings.ignore)
    PICTURES.write(labelled(pairs, legend), legend.classes)
    names, counts = [it["name"] for it in legend.classes], PICTURES["counts"]
    shares = zip([f"{names[0]} (background)", *names[1:], "ignored"], counts.sum(0), strict=True)
    told = ", ".join(f"{name}: {100 * it / counts.sum():.3g}%" for name, it in shares if it)
    sizes = listed(dict.fromkeys(f"{width}×{height}" for height, width in PICTURES["shape"]), 2)
    say(f"convert: {counted(len(counts), 'picture')} ({sizes}) → {PICTURES.path}; classes {told}")


if __name__ == "__main__":
    run(main)
