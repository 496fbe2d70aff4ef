"""Masks as people paint and save them."""

import io

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import binary_dilation, gaussian_filter

from stagewise.core.console import UserError
from tests.masks.pictures import class_names, labels, paletted, picture, save, stored

TWO, FOUR = ([labels(n, classes) for n in range(3)] for classes in (2, 4))
COLOURS = np.array([(0, 0, 0), (255, 0, 0), (0, 128, 0), (30, 30, 255)], np.uint8)
NUMBERS, HEX = ["0", "1", "2", "3"], ["0", "#008000", "#1e1eff", "#ff0000"]
BY_HEX = np.array([0, 3, 1, 2])


@pytest.fixture
def read(stage):
    def read(masks, suffix="png", **settings):
        for n, mask in enumerate(masks):
            save(f"in/images/{n}.png", picture(n, np.shape(mask)[:2]))
            save(f"in/masks/{n}.{suffix}", mask)
        stage("masks.convert", source="in", **settings)
        return np.array([mask for _, mask in stored().values()])

    return read


def soft(mask):
    return gaussian_filter(mask.astype(float), 0.4)


def jpeg(colours, quality):
    Image.fromarray(colours).save(stream := io.BytesIO(), "JPEG", quality=quality)
    return np.array(Image.open(stream))


def rimmed(mask):
    return np.where(mask, 255, 100 * binary_dilation(mask)).astype(np.uint8)


@pytest.mark.parametrize(
    ("paint", "suffix", "names"),
    [
        (lambda mask: mask, "png", ["0", "1"]),
        (lambda mask: mask * 255, "png", ["0", "255"]),
        (lambda mask: 255 - mask * 255, "png", ["255", "0"]),
        (lambda mask: mask > 0, "png", ["0", "255"]),
        (lambda mask: mask * np.uint16(65535), "png", ["0", "65535"]),
        (lambda mask: (255 * soft(mask)).round().astype(np.uint8), "png", ["0", "255"]),
        (rimmed, "png", ["0", "255"]),
        (lambda mask: mask * 255, "jpg", ["0", "255"]),
        (
            lambda mask: (38 * gaussian_filter(1.0 * mask, 0.6)).round().astype("u1"),
            "png",
            ["0", "38"],
        ),
        (lambda mask: np.stack(3 * [mask * 255] + [mask * 255], -1), "tif", ["0", "255"]),
        (soft, "tif", ["0", "255"]),
        (lambda mask: mask.astype(np.float32), "npy", ["0", "1"]),
        (lambda mask: 2 * mask.astype(int) - 1, "npy", ["-1", "1"]),
        (lambda mask: Image.fromarray(mask * 255).convert("RGB"), "png", ["0", "255"]),
        (lambda mask: paletted(1 - mask, [(255, 255, 255), (0, 0, 0)]), "png", ["0", "255"]),
        (lambda mask: paletted(mask, [(0, 0, 0), (0, 0, 0)]), "png", ["0", "1"]),
        (
            lambda mask: np.stack([0 * mask + 255, 0 * mask, 0 * mask, mask * 255], -1),
            "png",
            ["0", "#ff0000"],
        ),
    ],
)
def test_of_two_classes_the_rarer_is_the_foreground(read, capsys, paint, suffix, names):
    np.testing.assert_array_equal(read(map(paint, TWO), suffix), TWO)
    assert class_names() == names
    assert f"{names[0]} (background): 93.7%, {names[1]}: 6.31%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("paint", "suffix", "names"),
    [
        (lambda mask: mask, "png", NUMBERS),
        (lambda mask: mask * 85, "png", ["0", "85", "170", "255"]),
        (lambda mask: paletted(mask, COLOURS), "png", NUMBERS),
        (lambda mask: np.eye(4)[mask], "npy", NUMBERS),
        (lambda mask: COLOURS[mask], "png", HEX),
        (lambda mask: Image.fromarray(COLOURS[mask]).quantize(4), "gif", None),
    ],
)
def test_many_classes_are_numbers_greys_colours_or_channels(read, paint, suffix, names):
    found = read(map(paint, FOUR), suffix)
    assert len({*zip(found.flat, np.ravel(FOUR), strict=True)}) == len(np.unique(found)) == 4
    assert not names or class_names() == names
    assert not names or (found == (BY_HEX[FOUR] if names is HEX else FOUR)).all()


def test_palettes_that_differ_between_files_go_by_colour(read):
    orders = [0, 1, 2, 3], [3, 2, 1, 0], [1, 0, 3, 2]
    masks = (
        paletted(np.argsort(o)[mask], COLOURS[o]) for mask, o in zip(FOUR, orders, strict=True)
    )
    np.testing.assert_array_equal(read(masks), BY_HEX[FOUR])


def test_blended_colours_count_as_the_nearest_painted_one(read):
    blended = (gaussian_filter(COLOURS[mask].astype(float), 0.4, axes=(0, 1)) for mask in FOUR)
    np.testing.assert_array_equal(
        read(mask.round().astype(np.uint8) for mask in blended), BY_HEX[FOUR]
    )


@pytest.mark.parametrize(
    ("value", "settings", "suffix"),
    [
        (255, {}, "png"),
        (255, {}, "palette"),
        (-1, {}, "npy"),
        (np.nan, {}, "npy"),
        (9, {"ignore": 9}, "png"),
    ],
)
def test_unlabelled_pixels_are_no_class(read, capsys, value, settings, suffix):
    masks = np.where(np.arange(44) > 39, value, np.array(FOUR, int))
    masks = masks if suffix == "npy" else masks.astype(np.uint8)
    palette = [*COLOURS, *[(9, 9, 9)] * 251, (224, 224, 192)]
    painted = [paletted(mask, palette) for mask in masks] if suffix == "palette" else masks
    found = read(painted, suffix.replace("palette", "png"), **settings)
    np.testing.assert_array_equal(found, np.where(np.arange(44) > 39, 255, FOUR))
    assert "ignored: 9.09%" in capsys.readouterr().err


@pytest.mark.parametrize("quality", [75, 95])
def test_no_class_is_lost_in_jpeg_and_colours_are_named_as_they_were_painted(read, quality):
    true = np.kron(FOUR, np.ones((3, 3), int))
    masks = [jpeg(COLOURS[mask], quality) for mask in true]
    found = read(masks)
    assert len(class_names()) == 4
    assert all(np.bincount(found[true == n]).max() > 0.97 * np.sum(true == n) for n in range(4))
    found = read(masks, foreground="#ff0000", ignore="#1e1eff")
    assert np.mean(found == np.array([0, 1, 0, 255])[true]) > 0.99


def test_a_wide_blur_is_an_edge_too(read):
    shades = np.clip(8 * np.arange(-6, 38) + np.arange(36)[:, None] % 8, 0, 255).astype(np.uint8)
    np.testing.assert_array_equal(read([shades], foreground=255)[0], shades > 127)
    assert class_names() == ["0", "255"]


def test_a_thin_smooth_line_of_another_colour_is_not_taken_for_an_edge(read):
    masks = COLOURS[2 * np.array(TWO)].astype(float)
    masks[:, :, 30] = COLOURS[1]
    masks = gaussian_filter(masks, 0.5, axes=(1, 2)).astype(np.uint8)
    with pytest.raises(UserError, match="has thin marks in colours such as #c"):
        read(masks)
    found = read(masks, classes={"background": 0, "blob": "#008000", "line": "#ff0000"})
    assert (found[:, :, 30] == 2).all()


def test_parameters_choose_the_foreground_and_name_the_classes(read):
    np.testing.assert_array_equal(read(TWO, foreground=0), 1 - np.array(TWO))
    np.testing.assert_array_equal(read(FOUR, foreground=2), np.equal(FOUR, 2))
    np.testing.assert_array_equal(read(FOUR, foreground="nonzero"), np.sign(FOUR))
    found = read(map(rimmed, TWO), classes={"tile": 0, "hole": "#ffffff", "rim": 100})
    np.testing.assert_array_equal(found == 2, TWO)
    assert class_names() == ["tile", "rim", "hole"]
    assert (found == 1).sum() > 100
    np.testing.assert_array_equal(read(TWO, classes={"a": 0, "background": 1}), 1 - np.array(TWO))


@pytest.mark.parametrize(
    ("masks", "settings", "message"),
    [
        ([0 * mask for mask in TWO], {}, r"masks/0.png: the masks have 1 plain value in all \(0\)"),
        ([TWO[0], 255 * TWO[1]], {}, "0.png marks with 1, and .*1.png with 255"),
        ([np.kron(np.arange(99, dtype="u2").reshape(9, 11), np.ones((4, 4), "u2"))], {}, "nonzero"),
        (FOUR, {"classes": {"a": 0, "b": 1, "c": 2}}, "0.png: has the value 3, which convert.cl"),
        ([85 * mask for mask in FOUR], {"classes": {"a": 0, "b": 255}}, "has the value 85"),
        (TWO, {"classes": {"a": 0, "b": 255}}, "has the value 1"),
        (TWO, {"classes": {"a": 1, "b": 1}}, "two names have one value"),
        ([255 * TWO[0], np.uint16(65535) * TWO[1]], {}, "marks with 255, and .* with 65535"),
        ([FOUR[0], paletted(FOUR[1], COLOURS)], {}, "marks with 1, and .* with #ff0000"),
        ([np.stack([*3 * [0 * TWO[0]], 255 * TWO[0]], -1)], {}, "black paint on transparency"),
        (FOUR, {"foreground": 7}, "the masks have no 7, only 0, 1, 2, 3"),
    ],
)
def test_masks_that_are_ambiguous_are_refused(read, masks, settings, message):
    with pytest.raises(UserError, match=message):
        read(masks, **settings)


@pytest.mark.parametrize(
    ("folder", "told"),
    [
        (
            "membrane",
            "30 pictures (512×512) → data/pictures.h5; classes 255 (background): 78%, 0: 22%",
        ),
        ("blowholes", "→ data/pictures.h5; classes 0 (background): 99.8%, 255: 0.1"),
    ],
)
def test_public_sets_convert_untouched(stage, outside, capsys, folder, told):
    stage("masks.convert", source=str(outside / "masks" / folder))
    assert told in capsys.readouterr().err
