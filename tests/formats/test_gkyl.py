import struct

import numpy as np
import pytest

from stagewise.core.console import UserError
from stagewise.tasks.xpoint.readers import gkeyll
from stagewise.tasks.xpoint.readers.gkeyll import read_gkyl
from tests.fields import gkyl_bytes
from tests.projects import refusal

VALUES = np.arange(4 * 6 * 3.0).reshape(4, 6, 3)
BLOCKS = [((3, 1), (4, 6)), ((1, 1), (2, 2)), ((1, 3), (2, 6))]


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "a.gkyl").write_bytes(data)
        return read_gkyl(tmp_path / "a.gkyl")

    return read


@pytest.mark.parametrize("layout", [{}, {"blocks": BLOCKS}, {"version": 0}])
@pytest.mark.parametrize("dtype", ["<f4", "<f8"])
def test_every_layout_gives_the_array(read, layout, dtype):
    array = read(gkyl_bytes(VALUES.astype(dtype), upper=[2, 3], **layout))
    np.testing.assert_array_equal(array.values, VALUES)
    np.testing.assert_allclose(array.centres(0), [0.25, 0.75, 1.25, 1.75])


def test_gkeylls_own_files_give_their_known_values(outside):
    field = read_gkyl(outside / "gkeyll/native/turb-field_2.gkyl").values
    np.testing.assert_allclose(field[10, 20, 3:5], [-0.0266744443, 0.0249918412], rtol=1e-8)
    euler = read_gkyl(outside / "gkeyll/other/euler-4-ranges.gkyl").values
    assert euler.shape == (200, 200, 5)
    np.testing.assert_allclose(
        euler[[0, 0, -1, -1], [0, -1, 0, -1], 0], [0.138, 0.5323, 0.5323, 1.5]
    )


def test_a_file_cut_anywhere_is_refused(read):
    data = gkyl_bytes(VALUES, metadata={"time": 1.0}, blocks=BLOCKS)
    for size in range(len(data)):
        with pytest.raises(UserError, match=r"a\.gkyl: is truncated"):
            read(data[:size])


def test_no_header_can_cause_a_crash_or_a_huge_allocation(read):
    data = gkyl_bytes(VALUES, blocks=BLOCKS)
    refused = 0
    for offset in range(5, 157, 8):
        for claim in (0, 9, 2**40, 2**64 - 1):
            try:
                array = read(data[:offset] + struct.pack("<Q", claim) + data[offset + 8 :])
                np.testing.assert_array_equal(array.values, VALUES)
            except UserError:
                refused += 1
    assert refused > 50


def test_ranges_that_leave_a_hole_are_refused(read):
    with pytest.raises(UserError, match="leave 4 cells out"):
        read(gkyl_bytes(VALUES, blocks=BLOCKS[::2]) + bytes(999))


def test_a_time_series_is_named_as_one(outside):
    with pytest.raises(UserError, match="a time series"):
        read_gkyl(outside / "gkeyll/native/turb-field-energy.gkyl")


@pytest.mark.parametrize(
    ("basis", "order", "functions", "last"),
    [
        ("serendipity", 1, 4, lambda x, y: 3 / 2 * x * y),
        ("serendipity", 2, 8, lambda x, y: 15**0.5 / 4 * x * (3 * y**2 - 1)),
        ("serendipity", 3, 12, lambda x, y: 21**0.5 / 4 * x * (5 * y**3 - 3 * y)),
        ("tensor", 2, 9, lambda x, y: 5 / 8 * (3 * x**2 - 1) * (3 * y**2 - 1)),
        ("tensor", 3, 16, lambda x, y: 7 / 8 * (5 * x**3 - 3 * x) * (5 * y**3 - 3 * y)),
    ],
)
def test_a_basis_has_its_size_and_its_last_function(basis, order, functions, last):
    sampled = gkeyll.evaluate(np.eye(functions)[-1][None, None], basis, order, points=4)
    centres = np.array([-0.75, -0.25, 0.25, 0.75])
    np.testing.assert_allclose(sampled[..., 0], last(centres[:, None], centres))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("value", "upper", "message"),
    [
        (1e200, 1, "Bx is out of float32's range"),
        (np.inf, 1, "Bx is NaN or infinite"),
        (1, 1e200, "x is out of float32's range"),
        (1, 1e-300, "x has steps of only"),
        (1, np.inf, "its domain is"),
    ],
)
def test_extreme_numbers_are_refused_before_anything_overflows(tmp_path, value, upper, message):
    values, modal_basis = np.ones((4, 4, 32)), {"polyOrder": 1, "basisType": "tensor"}
    values[0, 0, 12] = value
    (tmp_path / "a-field_1.gkyl").write_bytes(gkyl_bytes(values, [upper, 1], modal_basis))
    assert message.lower() in refusal("find", tmp_path).lower()
