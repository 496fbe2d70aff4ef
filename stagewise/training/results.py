"""What a finished training leaves: the model and its metrics."""

import copy
import json
import math
from pathlib import Path

import torch
from torch import nn

from stagewise.core.console import counted, say
from stagewise.core.files import transaction, write_text
from stagewise.core.metric_files import TRAINING
from stagewise.training.distributed.memory import peak_memory_mb
from stagewise.training.distributed.precision import inferring
from stagewise.training.distributed.world import World
from stagewise.training.fit import Fitted
from stagewise.training.job import Job
from stagewise.training.model_file import MODEL, Trained, save_model, weights_sha256
from stagewise.training.trainer import PROFILES
from stagewise.training.validation import valid_metrics


@transaction()
def save_results(job: Job, world: World, fitted: Fitted, top_k_folder: Path) -> None:
    def save(path: Path, model: nn.Module) -> None:
        with inferring(model, job.dtype, world.device):
            job.task.calibrate(model)
        debug = job.options.debug
        save_model(path, Trained(job.task_name, job.task, model, job.dtype, debug, job.kernels))

    record, kept, last = fitted.record, fitted.kept, fitted.record.epochs[-1]
    if job.options.checkpoints_save_top_k > 1:
        other = copy.deepcopy(fitted.model)
        for row, weights in record.best:
            other.load_state_dict(weights)
            save(top_k_folder / f"epoch_{row['epoch']}.pt", other)
        say(f"train: the best {counted(len(record.best), 'epoch')} → {top_k_folder}")
    save(MODEL, fitted.model)

    names = valid_metrics(job.task)
    scores = {name: round(kept[name], 6) if math.isfinite(kept[name]) else None for name in names}
    metrics = {
        "steps": last["step"],
        "epochs": last["epoch"],
        **scores,
        "lr": record.lr,
        "samples_per_second": round(fitted.samples_per_second, 1),
        "peak_memory_mb": peak_memory_mb(world.device),
        "precision": job.dtype,
        "torch": torch.__version__,  # which may be a site's own, and not the pinned one
        "world_size": world.size,
        "weights_sha256": weights_sha256(fitted.model),
        "resumed_from_step": fitted.resumed_from_step,
        **({"debug": job.options.debug} if job.options.debug else {}),
    }
    write_text(TRAINING, json.dumps(metrics, indent=2) + "\n")
    if job.options.profiler:
        say(f"train: profile → {PROFILES}")
    say(
        f"train: {counted(last['step'], 'step')} at {fitted.samples_per_second:,.0f} samples/s; "
        f"kept epoch {kept['epoch']} of {last['epoch']}, "
        f"with valid_loss {kept['valid_loss']:.4g} → {MODEL}"
    )
