import contextlib
import io
import os
import pickle
import tracemalloc

import numpy as np
import pytest

from stagewise.core.console import UserError
from stagewise.io.arrays import read_objects

ARRAYS = [
    np.arange(24, dtype="<f4").reshape(2, 3, 4),
    np.asfortranarray(np.arange(6, dtype=">f8").reshape(2, 3)),
    np.arange(10, dtype="u1")[::2],
    np.array([1, 2, 3], object),
    np.array(7),
    np.float32(0.5),
    6,
]


def read(data):
    return read_objects(io.BytesIO(data), "a.npz")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_come_back_as_numpy_pickled_them(protocol):
    found = read(pickle.dumps(np.fromiter(ARRAYS, object), protocol))
    assert [np.asarray(it).tolist() for it in found] == [np.asarray(it).tolist() for it in ARRAYS]
    assert found[0].dtype == np.float32


def test_numpy_1s_module_names_are_read():
    data = pickle.dumps(np.fromiter(ARRAYS, object), 3)
    assert b"numpy._core" in data
    assert np.array_equal(read(data.replace(b"numpy._core", b"numpy.core"))[0], ARRAYS[0])


def test_any_other_call_is_refused_and_not_made(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(UserError, match=r"a\.npz: its pickle calls 'posix\.mkdir'"):
        read(pickle.dumps(np.fromiter([ARRAYS[0], MakesAFolder()], object)))
    assert not (tmp_path / "made").exists()


def test_what_is_no_array_of_numbers_is_refused():
    class BytesAsObjects:
        def __reduce__(self):
            return np.ndarray, ((1,), np.dtype(object), bytes(8))

    endless = []
    endless.append(endless)
    for value in (BytesAsObjects(), endless, {"a": 1}, "text", np.array(["text"])):
        with pytest.raises(UserError, match="holds a"):
            read(pickle.dumps([value]))


def test_a_damaged_pickle_is_read_or_explained():
    whole, rng = pickle.dumps(np.fromiter(ARRAYS, object), 4), np.random.default_rng(0)
    for length in range(len(whole)):
        with pytest.raises(UserError, match="damaged"):
            read(whole[:length])
        with contextlib.suppress(UserError):
            read(whole[:length] + rng.bytes(1) + whole[length + 1 :])


def test_a_tiny_pickle_takes_little_memory_whatever_it_claims():
    nested = [0] * 60
    for _ in range(3):
        nested = [nested] * 60
    rows, many = (it.to_bytes(4, "little") for it in (77_777, 2**24))
    tracemalloc.start()
    assert read(b"\x80\x02]r" + many + b".") == []  # an index of its memo
    assert read(pickle.dumps(np.empty((77_777, 0), object), 2).replace(rows, many)) == []
    with pytest.raises(UserError, match="more values than it has bytes"):
        read(pickle.dumps(nested))
    with pytest.raises(UserError, match="damaged"):
        read(b"\x80\x05\x96" + many + bytes(4) + b".")  # the length of a bytearray
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
