"""Pair each picture with its mask, work out the classes, and gather all in one HDF5 store."""

from stagewise import run, say
from stagewise.core import params
from stagewise.tasks.masks.convert import (
    Convert,
    find_pairs,
    labelled_pictures,
    summarise,
    take_census,
)
from stagewise.tasks.masks.legend import find_legend
from stagewise.tasks.masks.store import PICTURES


def main() -> None:
    settings = params.load("convert", Convert)
    pairs = find_pairs(settings)
    census = take_census(pairs)
    legend = find_legend(census, settings.classes, settings.foreground, settings.ignore)
    PICTURES.write(labelled_pictures(pairs, legend), legend.classes)
    say(f"convert: {summarise(PICTURES)}")


if __name__ == "__main__":
    run(main)
