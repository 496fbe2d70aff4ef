"""What a finished training leaves: the model, its metrics and its curves."""

import copy
import json
import math
from pathlib import Path

from torch import nn

from stages.console import counted, say
from stages.engine.fit import Fitted
from stages.engine.memory import peak_memory_mb
from stages.engine.metric_files import EPOCHS, STEPS, TRAINING
from stages.engine.model_file import MODEL, Trained, save_model, weights_sha256
from stages.engine.precision import inferring
from stages.engine.run import Run
from stages.engine.trainer import PROFILES
from stages.engine.validation import valid_metrics
from stages.engine.world import World
from stages.formats.atomic import write_text
from stages.formats.tables import save_table


def save_results(run: Run, world: World, fitted: Fitted, top_k_folder: Path) -> None:
    def save(path: Path, model: nn.Module) -> None:
        with inferring(model, run.dtype, world.device):
            run.task.calibrate(model)
        save_model(path, Trained(run.task_name, run.task, model, run.dtype, run.options.debug))

    record, kept, last = fitted.record, fitted.kept, fitted.record.epochs[-1]
    if run.options.checkpoints_save_top_k > 1:
        other = copy.deepcopy(fitted.model)
        for row, weights in record.best:
            other.load_state_dict(weights)
            save(top_k_folder / f"epoch_{row['epoch']}.pt", other)
        say(f"train: the best {counted(len(record.best), 'epoch')} → {top_k_folder}")
    save(MODEL, fitted.model)

    scores = {
        n: round(kept[n], 6) if math.isfinite(kept[n]) else None for n in valid_metrics(run.task)
    }
    metrics = {
        "steps": last["step"],
        "epochs": last["epoch"],
        **scores,
        "lr": record.lr,
        "samples_per_second": round(fitted.samples_per_second, 1),
        "peak_memory_mb": peak_memory_mb(world.device),
        "precision": run.dtype,
        "world_size": world.size,
        "weights_sha256": weights_sha256(fitted.model),
        "resumed_from_step": fitted.resumed_from_step,
        **({"debug": run.options.debug} if run.options.debug else {}),
    }
    for path, rows in ((EPOCHS, record.epochs), (STEPS, record.steps)):
        save_table(path, list(rows[0]), (list(row.values()) for row in rows))
    write_text(TRAINING, json.dumps(metrics, indent=2) + "\n")
    if run.options.profiler:
        say(f"train: profile → {PROFILES}")
    say(
        f"train: {counted(last['step'], 'step')} at {fitted.samples_per_second:,.0f} samples/s; "
        f"kept epoch {kept['epoch']} of {last['epoch']}, "
        f"with valid_loss {kept['valid_loss']:.4g} → {MODEL}"
    )
