import io
import zipfile

import numpy as np
import pytest

from stagewise.core.console import UserError
from stagewise.io.arrays import open_npz

STACK = np.arange(60.0).reshape(3, 4, 5)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("values", [STACK, np.asfortranarray(STACK), STACK.astype(">f4")])
def test_slices_equal_what_numpy_loads(tmp_path, save, values):
    save(tmp_path / "a.npz", stack=values)
    with open_npz(tmp_path / "a.npz") as arrays:
        for index in (2, 0, ()):
            np.testing.assert_array_equal(arrays["stack"][index], STACK[index])


def test_a_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    np.savez(tmp_path / "a.npz", trap=np.array([Trap()]))
    with open_npz(tmp_path / "a.npz") as arrays, pytest.raises(UserError, match="pickled"):
        arrays["trap"][()]
    assert not (tmp_path / "sprung").exists()


def test_a_header_that_claims_too_much_is_refused(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("psi.npy", header.getvalue() + bytes(64))
    message = "claims 8,000,000,000,000 bytes and it holds 64"
    with pytest.raises(UserError, match=message), open_npz(tmp_path / "a.npz"):
        pass


def test_a_flipped_bit_is_noticed(tmp_path):
    np.savez(tmp_path / "a.npz", psi=np.ones((64, 64)))
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[20_000] ^= 1
    (tmp_path / "a.npz").write_bytes(data)
    with open_npz(tmp_path / "a.npz") as arrays, pytest.raises(UserError, match="damaged"):
        arrays["psi"][()]
