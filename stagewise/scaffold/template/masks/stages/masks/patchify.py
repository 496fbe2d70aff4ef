"""Split the pictures, take the scaling from train, and choose patches that balance the classes."""

from dataclasses import asdict

from stagewise import run, say
from stagewise.core import params
from stagewise.core.files import transaction
from stagewise.core.splits import TRAIN
from stagewise.tasks.masks.patchify import Patchify, choose_patches, split_pictures, summarise
from stagewise.tasks.masks.store import PATCHES, PATCHES_FORMAT, PICTURES, SPLIT, Scaling


def main() -> None:
    settings = params.load("patchify", Patchify)
    split = split_pictures(PICTURES, settings)
    train_pictures = (pixels for pixels, _ in PICTURES.read(split.members(TRAIN)))
    scaling = Scaling.of(train_pictures, PICTURES.channels())
    train, valid = choose_patches(PICTURES, split, settings)

    contents = {
        "facts": {"classes": PICTURES.classes(), "scaling": asdict(scaling), "size": train.size},
        "twins": split.twin_shares(),
        "consecutive": split.consecutive,
        "train": train.places,
        "valid": valid.places,
    }
    with transaction():
        PATCHES_FORMAT.write_json(PATCHES, contents, indent=None)
        split.save(SPLIT)
    say(f"patchify: {summarise(PICTURES, split, train)}")


if __name__ == "__main__":
    run(main)
