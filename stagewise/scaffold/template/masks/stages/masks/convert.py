"""Pair each picture with its mask, work out the classes, and gather all in one HDF5 store."""

from stagewise import run, say
from stagewise.core import params
from stagewise.io.images.pairs import open_pairs
from stagewise.tasks.masks.classes import Census, find_legend
from stagewise.tasks.masks.convert import Convert, find_pairs, labelled_pictures, summarise
from stagewise.tasks.masks.store import PICTURES


def main() -> None:
    settings = params.load("convert", Convert)
    pairs = find_pairs(settings)
    census = Census(masks for _, _, masks in open_pairs(pairs, "masks"))
    legend = find_legend(census, settings.classes, settings.foreground, settings.ignore)
    PICTURES.write(labelled_pictures(pairs, legend), legend.classes)
    say(f"convert: {summarise(PICTURES)}")


if __name__ == "__main__":
    run(main)
