"""Which pictures count as showing one specimen. The answers come from how they were made."""

import io

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from stagewise.tasks.masks.simulate import draw_cells
from stagewise.tasks.masks.store import Picture, PictureStore
from stagewise.tasks.masks.twins import find_twins
from tests.masks.pictures import photograph

SIDE = 96


@pytest.fixture
def twins(tmp_path):
    def twins(pairs):
        store = PictureStore(tmp_path / "pictures.h5")
        pictures = (Picture("a", "a", pixels[None], mask) for pixels, mask in pairs)
        store.write(pictures, [{"name": "0"}, {"name": "1"}])
        return find_twins(store).tolist()

    return twins


def grain(seed):
    return 100 + 80 * gaussian_filter(np.random.default_rng(seed).normal(size=(SIDE, SIDE)), 1)


def tile(specimen, light=0):
    return photograph(specimen, light, grain(specimen), SIDE)


def as_jpeg(pixels):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG", quality=50)
    return np.array(Image.open(stream))


def resized(pair, width, height):
    filters = Image.Resampling.BICUBIC, Image.Resampling.NEAREST
    return [
        np.array(Image.fromarray(plane).resize((width, height), how))
        for plane, how in zip(pair, filters, strict=True)
    ]


EDITS = {
    "a copy with another mask": lambda pixels, mask: (pixels, 0 * mask),
    "recompressed": lambda pixels, mask: (as_jpeg(pixels), mask),
    "halved": lambda *pair: resized(pair, 48, 48),
    "stretched": lambda *pair: resized(pair, 200, 150),
    "flipped and recompressed": lambda pixels, mask: (as_jpeg(pixels[::-1]), mask[::-1]),
    "turned and cropped": lambda *pair: [np.rot90(plane)[6:] for plane in pair],
    "with another gamma, in 16 bits": lambda pixels, mask: (
        (65535 * (pixels / 255) ** 0.5).astype(np.uint16),
        mask,
    ),
    "cropped under other light": lambda *_: [plane[5:, :-8] for plane in tile(3, light=1)],
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_picture_is_a_twin_of_its_original_alone(twins, edit):
    assert twins([*map(tile, range(12)), EDITS[edit](*tile(3))]) == [*range(12), 3]


def test_twins_are_found_without_any_foreground(twins):
    pairs = [tile(specimen, light) for light in range(2) for specimen in range(8)]
    assert twins((pixels, 0 * mask) for pixels, mask in pairs) == 2 * [*range(8)]


def test_many_copies_do_not_hide_another_exposure(twins):
    exposures = [tile(0, light) for light in range(2)]
    copies = [[np.rot90(plane, turn) for plane in pair] for pair in exposures for turn in range(4)]
    assert twins([*copies, *copies, *map(tile, range(1, 21))]) == [*16 * [0], *range(16, 36)]


@pytest.mark.parametrize(("specimens", "lights"), [(12, 3), (5, 12)])
def test_exposures_in_a_row_are_not_taken_for_a_film(twins, specimens, lights):
    for start in range(0, 120, 20):
        shown = np.repeat(range(specimens), lights)
        found = twins(photograph(start + n, light) for light, n in enumerate(shown))
        assert found == (shown * lights).tolist()


VIGNETTE = 100 * (np.hypot(*np.mgrid[:SIDE, :SIDE] - SIDE / 2) < 44)


@pytest.mark.parametrize("ground", [grain(99), VIGNETTE], ids=["backdrop", "vignette"])
@pytest.mark.parametrize("labelled", [True, False])
def test_a_shared_ground_joins_no_specimens_and_hides_no_twins(twins, ground, labelled):
    pairs = [photograph(n, light, ground, SIDE) for light in range(2) for n in range(20)]
    assert twins((pixels, labelled * mask) for pixels, mask in pairs) == 2 * [*range(20)]


def test_pictures_of_nothing_but_noise_are_no_twins(twins):
    noise = np.random.default_rng(0).integers(90, 110, (60, 24, 24), dtype=np.uint8)
    assert twins((pixels, 0 * pixels) for pixels in noise) == [*range(60)]


def test_the_synthetic_pictures_have_no_twins(twins):
    assert twins(draw_cells(40, np.random.default_rng([0, n])) for n in range(200)) == [*range(200)]
