"""The model file: weights and all that `predict` needs, as plain values and tensors."""

import hashlib
import io
import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from stagewise.core import params
from stagewise.core.console import UserError, lacks_memory, warn
from stagewise.core.dvc_yaml import PARAMS, parse_yaml
from stagewise.core.files import Format, atomic_file
from stagewise.core.fold_paths import in_fold
from stagewise.core.project import STAGES, current_code
from stagewise.core.redaction import MASK, masked
from stagewise.core.task import Task, find_task
from stagewise.pipeline.sources import (
    FORMER_SOURCES,
    changed_code,
    changed_sources,
    former_line,
    project_code,
    source_hashes,
)
from stagewise.training.devices import named_device
from stagewise.training.precision import Kernels, inferring, precision_name, using
from stagewise.training.sampling import fork_rng

FORMAT = Format("stagewise.model", 1)
MODEL = in_fold(Path("models/model.pt"))
TOLERANCE = 1e-4  # for the stored example, as a share of its largest output
DAMAGE = pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError
OWN_CODE = "give --project, with the folder of the project that trained it"


@dataclass(frozen=True)
class Trained:
    """What a model file holds: a model, its task, and how it computed in training."""

    task_name: str
    task: Task
    model: nn.Module
    dtype: str
    debug: str | None  # the options that made its training a debugging run
    kernels: Kernels

    def precision(self, device: torch.device) -> str:
        return precision_name(self.dtype, device, self.kernels.tf32)

    @contextmanager
    def ready(self, device: torch.device) -> Iterator[None]:
        """Have the model compute on that device as it did in training."""
        with using(self.kernels, self.dtype, device), inferring(self.model, self.dtype, device):
            yield


def save_model(path: Path, trained: Trained) -> None:
    example = make_example(trained.task, trained.model)
    is_checked = example or trained.task.sources
    contents = {
        **FORMAT.stamp,
        "task": trained.task_name,
        "settings": masked(trained.task.settings.model_dump(mode="json")),
        "facts": trained.task.facts,
        "dtype": trained.dtype,
        "debug": trained.debug,
        "kernels": asdict(trained.kernels),
        "sources": _source_hashes(trained.task),
        "example": example,
        **({} if is_checked else {"code": project_code(trained.task_name)}),
    }
    data = packed(contents, trained.model)
    with atomic_file(path) as draft:
        draft.write_bytes(data)


def packed(contents: Mapping[str, Any], model: nn.Module) -> bytes:
    """Make a model file in memory. On a file, torch would hide why a write failed."""
    weights = {name: value.cpu() for name, value in model.state_dict().items()}
    torch.save({**contents, "weights": weights}, stream := io.BytesIO())
    return stream.getvalue()


def load_model(path: Path) -> Trained:
    return rebuilt(read_model_file(path), path)


@fork_rng(0)
def rebuilt(contents: Mapping[str, Any], path: Path) -> Trained:
    """Build a file's model, unless the code here computes something else than its own did."""
    kind = find_task(contents["task"], path, f"; {OWN_CODE}")
    settings = {**kind.former_settings, **_with_secrets(contents["settings"])}
    task = kind(params.check(kind.Settings, settings, f"{path}: ", "model"), contents["facts"])
    try:
        model = task.build_model()
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    code = sys.modules[kind.__module__].__file__
    remedy = f"{OWN_CODE}, at the commit that trained it"
    try:
        model.load_state_dict(contents["weights"])
    except RuntimeError:
        raise UserError(f"{path}: its weights do not fit the model of {code}; {remedy}") from None
    if example := contents.get("example"):
        if cause := disagreement(task, model, example):
            raise UserError(f"{path}: was trained by other code than {code}, {cause}; {remedy}")
    else:
        _require_same_sources(path, task, contents["sources"], remedy)
        if name := changed_code(contents.get("code", {})):
            raise UserError(
                f"{path}: {name} is not as when this model was trained, and it has no example to "
                f"show that this is harmless; train again, or {remedy}"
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


def read_model_file(path: Path, data: bytes | None = None) -> dict[str, Any]:
    """Read the file, or else the `data` that came from it."""
    with io.BytesIO(data) if data else path.open("rb") as stream:
        try:
            contents = torch.load(stream, map_location="cpu", weights_only=True)
        except DAMAGE as error:
            if lacks_memory(error):
                raise UserError(f"{path}: ran out of memory") from None
            raise UserError(f"{path}: is damaged, or not a {FORMAT.name} file") from None
    FORMAT.require(contents if isinstance(contents, dict) else {}, path)
    return dict(contents)


def _with_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    """Take the passwords and keys that a model file masks from the project's params.yaml."""
    root = current_code().root
    if MASK not in str(settings) or not root or not (root / PARAMS).is_file():
        return settings
    given = parse_yaml((root / PARAMS).read_bytes(), str(PARAMS)).get("model") or {}
    same = [key for key in settings if key in given and masked(given[key], key) == settings[key]]
    return settings | {key: given[key] for key in same}


def _source_hashes(task: Task) -> dict[str, str]:
    return source_hashes(current_code().root or Path(), task.sources)


def _require_same_sources(path: Path, task: Task, then: Mapping[str, str], remedy: str) -> None:
    """Refuse a model without an example, if the files that define it are no longer the same."""
    now = _source_hashes(task)
    changed = changed_sources(current_code().root or Path(), then, now)
    if not changed:
        return
    name = changed[0]
    if name in now:
        raise UserError(
            f"{path}: {STAGES / name} changed since this model was trained, and it has no "
            f"example to show that this is harmless; train again, or {remedy}"
        )
    raise UserError(
        f"{path}: was trained with a {STAGES / name} that is not the stock one, and it has no "
        f"example to check the code here with; train again, or {remedy}. If the project's task "
        f"now carries that file's code, add this line to its {FORMER_SOURCES}: "
        + former_line(name, then[name], None)
    )


def make_example(task: Task, model: nn.Module) -> dict[str, Any] | None:
    """Compute the task's example, if it has one. That leaves the model on the CPU."""
    try:
        with fork_rng(0):
            given = apply_to_collection(task.example_input(), np.ndarray, torch.tensor)
        if given is None:
            return None
        if not is_plain(given):
            raise TypeError("it holds more than tensors, arrays and plain values")
        if not (output := _output(task, model, given)).isfinite().all():
            raise ValueError("its output is not finite")
    except Exception as error:  # which must not cost the training
        name = type(task).__name__
        warn(f"the model will need unchanged code, as {name}'s example failed: {error!r}")
        return None
    return {"input": given, "output": output}


def renewed_example(trained: Trained, example: Mapping[str, Any]) -> dict[str, Any]:
    """Compute the stored input's output with the weights that the model has by now."""
    output = _output(trained.task, deepcopy(trained.model), example["input"])
    return {**example, "output": output}


def disagreement(task: Task, model: nn.Module, example: Mapping[str, Any]) -> str | None:
    """Say how this code fails the stored example, if it does."""
    try:
        output, stored = _output(task, model, example["input"]), example["output"]
    except Exception as error:
        if lacks_memory(error):
            raise
        return f"which fails on its stored example ({error!r})"
    if output.shape != stored.shape:
        return "which gives its stored example an output of another shape"
    gap, largest = (output - stored).abs().max(), stored.abs().max()
    if gap <= TOLERANCE * largest:
        return None
    return f"which gets its stored example wrong by {gap / largest:.2%}"


def is_plain(value: object) -> bool:
    """Tell whether it can be saved, and loaded again without running code."""
    try:
        torch.save(value, stream := io.BytesIO())
        stream.seek(0)
        torch.load(stream, weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True


@fork_rng(0)
def _output(task: Task, model: nn.Module, given: Any) -> Tensor:
    """Compute in float32 on the CPU, where machines differ least."""
    copied = apply_to_collection(given, Tensor, torch.clone)
    # A program may have let oneDNN round float32 to 16 bits.
    before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            output = task.example_output(model.cpu().eval(), copied)
            return torch.as_tensor(output).double().clone()
    finally:
        torch.backends.mkldnn.enabled = before
