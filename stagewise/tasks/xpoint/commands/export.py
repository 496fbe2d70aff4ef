"""`stagewise convert` to HDF5: frames to a store, and any other Gkeyll array as it is."""

from pathlib import Path

from stagewise.core.files import Format
from stagewise.io.arrays import create_hdf5
from stagewise.tasks.xpoint.convert import store_runs
from stagewise.tasks.xpoint.ingest.runs import open_runs
from stagewise.tasks.xpoint.readers.contents import NoFieldError, size_name
from stagewise.tasks.xpoint.readers.gkeyll import read_gkyl, sampled
from stagewise.tasks.xpoint.readers.options import Reading

FORMAT = Format("stagewise.array", 1)
DESCRIPTION = "values is [cells along each axis..., component], at the coordinates axis_N."


def export(source: Path, destination: Path, options: Reading) -> str:
    """Write the source as HDF5, and return what was written, in words."""
    try:
        return store_runs(open_runs([source], options), destination)
    except NoFieldError:
        if source.suffix.lower() != ".gkyl":
            raise
    array = sampled(source, read_gkyl(source), options)
    with create_hdf5(destination, FORMAT, DESCRIPTION) as file:
        file.create_dataset("values", data=array.values, chunks=True)
        for axis in range(array.values.ndim - 1):
            file[f"axis_{axis}"] = array.centres(axis)
        for name, value in array.metadata.items():
            if isinstance(value, int | float | str):
                file["values"].attrs[name] = value
        file["values"].attrs.update(lower=array.lower, upper=array.upper)
    return f"an array of {size_name(array.values.shape)} that is no magnetic field"
