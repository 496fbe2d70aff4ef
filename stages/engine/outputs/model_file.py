"""The model file: weights and all that `predict` needs, as plain values and tensors."""

import hashlib
import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stages import params
from stages.console import UserError, lacks_memory, warn
from stages.engine.distributed.generators import borrowed_generators
from stages.engine.distributed.precision import Kernels, inferring, using
from stages.engine.distributed.runtime import named_device
from stages.engine.outputs.example import disagreement, make_example
from stages.engine.task import PACKAGE, Task, find_task
from stages.formats.files.atomic import atomic_file
from stages.formats.files.versions import Format
from stages.pipeline.released import released_defaults

FORMAT = Format("stagewise.model", 1)
MODEL = Path("models/model.pt")
DAMAGE = pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError
OWN_CODE = "give --project, with the folder of the project that trained it"


@dataclass(frozen=True)
class Trained:
    task_name: str
    task: Task
    model: nn.Module
    dtype: str
    debug: str | None  # the options that made its training a debugging run
    kernels: Kernels

    @contextmanager
    def ready(self, device: torch.device) -> Iterator[None]:
        """Have the model compute on that device as it did in training."""
        with using(self.kernels, self.dtype, device), inferring(self.model, self.dtype, device):
            yield


def save_model(path: Path, trained: Trained) -> None:
    contents = {
        **FORMAT.stamp,
        "task": trained.task_name,
        "settings": trained.task.settings.model_dump(mode="json"),
        "facts": trained.task.facts,
        "dtype": trained.dtype,
        "debug": trained.debug,
        "kernels": asdict(trained.kernels),
        "sources": _source_hashes(trained.task),
        "example": make_example(trained.task, trained.model),
        "weights": {name: value.cpu() for name, value in trained.model.state_dict().items()},
    }
    torch.save(contents, packed := io.BytesIO())  # on a file, it would hide why a write failed
    with atomic_file(path) as draft:
        draft.write_bytes(packed.getbuffer())


@borrowed_generators(0)
def load_model(path: Path) -> Trained:
    """Load a model, unless the code here computes something else with it than its own did."""
    contents = read_model_file(path)
    kind = find_task(contents["task"], path, f"; {OWN_CODE}")
    absent = released_defaults(contents["task"], "model", kind.Settings.model_fields)
    settings = params.check(kind.Settings, absent | contents["settings"], f"{path}: ", "model")
    task = kind(settings, contents["facts"])
    now = _source_hashes(task)
    changed = ", ".join(f"stages/{n}" for n in now if now[n] != contents["sources"].get(n))
    model = task.build_model()
    code = f"{changed or 'stages/'} of {PACKAGE.parent}"
    remedy = f"{OWN_CODE}, at the commit that trained it"
    try:
        model.load_state_dict(contents["weights"])
    except RuntimeError:
        raise UserError(f"{path}: its weights do not fit the model in {code}; {remedy}") from None
    if example := contents.get("example"):
        if cause := disagreement(task, model, example):
            cause += "" if changed else " (unless its weights were edited)"
            raise UserError(f"{path}: was trained by other code than {code}, {cause}; {remedy}")
    elif changed and "example" in contents:  # which 0.3.0 did not write, and its models must load
        raise UserError(
            f"{path}: {changed} changed since this model was trained, and its task has no "
            f"example_input to show that this is harmless; train again, or {remedy}"
        )
    elif changed:
        warn(
            f"{path}: {changed} changed since this model was trained; results may be off. The code "
            f"that runs is in {PACKAGE}; for another copy, {OWN_CODE}"
        )
    kernels = Kernels(**contents.get("kernels", {}))
    return Trained(contents["task"], task, model, contents["dtype"], contents.get("debug"), kernels)


@contextmanager
def predicting(path: Path, device: str = "auto") -> Iterator[Trained]:
    """Load a model, and ready it for new data."""
    chosen, trained = named_device(device), load_model(path)
    with trained.ready(chosen):
        yield trained


def weights_sha256(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, value in model.state_dict().items():
        digest.update(name.encode() + value.cpu().numpy().tobytes())
    return digest.hexdigest()


def read_model_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as stream:
        try:
            contents = torch.load(stream, map_location="cpu", weights_only=True)
        except DAMAGE as error:
            if lacks_memory(error):
                raise UserError(f"{path}: ran out of memory") from None
            raise UserError(f"{path}: is damaged, or not a {FORMAT.name} file") from None
    FORMAT.require(contents if isinstance(contents, dict) else {}, path)
    return dict(contents)


def _source_hashes(task: Task) -> dict[str, str]:
    texts = {name: (PACKAGE / name).read_text(encoding="utf-8") for name in task.sources}
    return {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items()}
