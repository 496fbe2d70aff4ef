"""Train the task's model, and save it with all that `predict` needs."""

import json
import resource
import sys
from dataclasses import astuple, fields
from pathlib import Path

import torch

from stages import params
from stages.console import counted, run, say
from stages.engine.fit import fit
from stages.engine.model_file import MODEL, Trained, save_model, weights_sha256
from stages.engine.module import Epoch
from stages.engine.options import Amp, Train
from stages.engine.precision import choose_device, inferring, is_emulated
from stages.engine.runtime import Runtime
from stages.engine.task import find_task
from stages.formats.atomic import write_text
from stages.formats.tables import save_table

METRICS = Path("metrics/train.json")
CURVES = Path("metrics/loss.csv")


def peak_memory_mb(device: torch.device) -> int:
    if device.type == "cuda":
        return round(torch.cuda.max_memory_allocated() / 2**20)
    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20)


def main() -> None:
    project, runtime = params.load_project(), params.load("runtime", Runtime)
    options, dtype = params.load("train", Train), params.load("amp", Amp).dtype
    kind = find_task(project.task, params.PARAMS)
    settings = params.load("model", kind.Settings)
    task, device = kind(settings, {}), choose_device(runtime.accelerator)
    emulated = " with float32 kernels" if is_emulated(dtype, device) else ""
    say(f"train: {project.task} on {device.type}, in {dtype}{emulated}")

    fitted = fit(task, options, dtype, runtime, project.seed)
    with inferring(fitted.model, dtype, device):
        task.calibrate(fitted.model)

    last, kept = fitted.history[-1], fitted.kept
    metrics = {
        "steps": last.step,
        "epochs": last.epoch,
        "valid_loss": round(kept.valid_loss, 6),
        "samples_per_second": round(fitted.samples_per_second, 1),
        "peak_memory_mb": peak_memory_mb(device),
        "precision": dtype,
        "world_size": 1,
        "weights_sha256": weights_sha256(fitted.model),
        "resumed_from_step": 0,
    }
    save_model(MODEL, Trained(project.task, settings, task, fitted.model, dtype))
    save_table(CURVES, [field.name for field in fields(Epoch)], map(astuple, fitted.history))
    write_text(METRICS, json.dumps(metrics, indent=2) + "\n")
    say(
        f"train: {counted(last.step, 'step')} at {fitted.samples_per_second:,.0f} samples/s; kept "
        f"epoch {kept.epoch} of {last.epoch}, with valid_loss {kept.valid_loss:.4g} → {MODEL}"
    )


if __name__ == "__main__":
    run(main)
