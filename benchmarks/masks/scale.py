"""The masks task's time and memory on many synthetic pictures, and on one that is very large."""

from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measuring import (
    ROUNDS,
    STAGEWISE,
    change,
    measure,
    middle,
    new_project,
    scratch,
    stage,
)
from stagewise.tasks.masks.simulate import draw_cells

COUNTS, SIDE, LARGE = (200, 2000), 256, 8192
PART = 1536  # of the large picture: three tiles, which one pass can still hold


def mosaic(side: int, seed: int) -> list[np.ndarray]:
    """Lay small synthetic pictures side by side, and their masks likewise."""
    rng = np.random.default_rng(seed)
    small = np.array([draw_cells(32, rng) for _ in range(16)])
    parts = small[rng.integers(16, size=(side // 32, side // 32))]
    return [parts[:, :, kind].swapaxes(1, 2).reshape(side, side) for kind in (0, 1)]


def project_of(folder: Path, count: int) -> Path:
    (source := folder / f"pictures-{count}").mkdir()
    for number in range(count):
        names = f"{number}.png", f"{number}_mask.png"
        for name, values in zip(names, mosaic(SIDE, number), strict=True):
            Image.fromarray(values).save(source / name, compress_level=1)
    return new_project(folder / str(count), "masks", {"convert.source": str(source)})


def compare_preparation(roots: list[Path]) -> None:
    names = "masks.convert", "masks.patchify"
    rounds = [[[stage(root, name) for name in names] for root in roots] for _ in range(ROUNDS)]
    for count, costs in zip(COUNTS, rounds[-1], strict=True):
        print(f"{count:,} pictures of {SIDE}²: convert {costs[0]}; patchify {costs[1]}")
    seconds = np.array(rounds)[..., 0].sum(axis=2)
    print(
        f"ten times the pictures take {middle(list(seconds[:, 1] / seconds[:, 0]))} times as long"
    )


def predict_large(root: Path) -> None:
    change(root, {"train.max_steps": 200})
    stage(root, "train")
    grey = mosaic(LARGE, 0)[0]
    Image.fromarray(grey).save(root / "large.png", compress_level=1)
    cost = measure([*STAGEWISE, "predict", "models/model.pt", "large.png"], root)
    # Only now, as a process that is started from this one would count torch among its memory.
    from stagewise.tasks.masks.inference import network_segmenter
    from stagewise.training.model_file import predicting

    with predicting(root / "models/model.pt", "cpu") as trained:
        model = network_segmenter(trained.model, trained.task.facts)
        logits = model.logits(model.scaling(grey[None, :PART, :PART])).diff(dim=0)[0]
        whole = (logits.sigmoid() >= trained.task.facts["threshold"]).numpy()
    inner = np.s_[: PART - model.reach, : PART - model.reach]
    tiled = np.array(Image.open(root / "predicted/large.png"))[inner] > 0
    print(
        f"a picture of {LARGE}²: {cost}. In its corner, of which {tiled.mean():.1%} is foreground, "
        f"{(tiled != whole[inner]).sum()} of {tiled.size:,} pixels differ from one untiled pass"
    )


def main() -> None:
    with scratch() as folder:
        roots = [project_of(folder, count) for count in COUNTS]
        compare_preparation(roots)
        predict_large(roots[0])


if __name__ == "__main__":
    main()
