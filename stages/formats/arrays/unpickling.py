"""NumPy's object arrays, which are pickles, read without running anything that they name.

Even numpy's own constructors can be made to take bytes for pointers. So each is met by a stand-in
that only keeps its arguments, and the numbers are then copied out of those.
"""

import pickle
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from stages.console import UserError

DEEPEST = 5  # of lists within lists; a pickle can hold itself
ADMITTED = {
    "numpy.dtype": "dtype",
    "numpy.ndarray": "class",
    "numpy.core.multiarray._reconstruct": "array",
    "numpy.core.multiarray.scalar": "scalar",
    "numpy.core.numeric._frombuffer": "buffer",
    "_codecs.encode": "bytes",  # as protocol 2 spells them
}


class _Call:
    """What a pickle gave to one of numpy's constructors, and then to its result."""

    kind: str
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle._Unpickler):
    """Python's own, as the one in C allocates whatever size or index a damaged pickle claims."""

    def load_bytearray8(self: Any) -> None:
        self.append(self.read(int.from_bytes(self.read(8), "little")))

    dispatch = {**pickle._Unpickler.dispatch, pickle.BYTEARRAY8[0]: load_bytearray8}  # noqa: RUF012

    def find_class(self, module: str, name: str) -> type[_Call]:
        full = f"{module}.{name}".replace("numpy._core.", "numpy.core.")  # numpy 2 moved it
        if full not in ADMITTED:
            raise UserError(f"its pickle calls {full!r}, and only numpy's arrays are read")
        return type("call", (_Call,), {"kind": ADMITTED[full]})


def read_objects(stream: IO[bytes], where: str) -> Any:
    """Read a pickle. Object arrays come as lists, and other arrays as they were."""
    try:
        value = _Unpickler(stream, encoding="latin1").load()
        return _plain(value, DEEPEST, iter(range(stream.tell(), 0, -1)))
    except UserError as error:
        raise UserError(f"{where}: {error}; nothing in it was run") from None
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{where}: is a damaged pickle ({error!r})") from None


def _plain(value: Any, depth: int, budget: Iterator[int]) -> Any:
    """Copy the numbers out. A list may be used again and again, so `budget` counts the values."""
    if not next(budget, 0):
        raise UserError("holds more values than it has bytes")
    match value:
        case None | int() | float():
            return value
        case list() | tuple() if depth:
            return [_plain(item, depth - 1, budget) for item in value]
        case _Call(kind="array", state=(_, shape, _, _, list() as items)) if depth:
            plain = np.fromiter((_plain(item, depth - 1, budget) for item in items), object)
            return plain.reshape(shape).tolist() if items else []
        case _Call(kind="array", state=(_, shape, dtype, fortran, data)):
            return _numbers(data, dtype).reshape(shape, order="F" if fortran else "C")
        case _Call(kind="buffer", arguments=(data, dtype, shape, order)):
            return _numbers(data, dtype).reshape(shape, order=order)
        case _Call(kind="scalar", arguments=(dtype, data)):
            return _numbers(data, dtype)[0]
    raise UserError(f"holds a {type(value).__name__} where numbers or arrays of them belong")


def _numbers(data: Any, dtype: _Call) -> NDArray[Any]:
    kind = np.dtype(dtype.state[1] + dtype.arguments[0])
    if kind.kind not in "biuf":
        raise UserError(f"holds an array of {kind}, which are no numbers")
    text = data.arguments[0] if isinstance(data, _Call) and data.kind == "bytes" else data
    return np.frombuffer(text.encode("latin1") if isinstance(text, str) else text, kind)
