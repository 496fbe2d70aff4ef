"""The trainer's rates in float32 and bfloat16, and `bare_loop`'s in bfloat16. Run it in a project.

A GPU takes seconds to warm up. The bare loop is timed after that, and so the trainer's first tenth
of the steps is left out too. Its rate includes reading, clipping, logging and validation.
"""

import json
import time
from dataclasses import replace

from benchmarks.bare_loop import figures
from stagewise.training.checkpoints import TrainState
from stagewise.training.devices import choose_devices
from stagewise.training.job import Job, load_job
from stagewise.training.loop import fit
from stagewise.training.options import plan_training
from stagewise.training.precision import using
from stagewise.training.ranks import World
from stagewise.training.sampling import Batches


def samples_per_second(job: Job, world: World) -> float:
    times = {}

    def watch(state: TrainState, _is_last: bool) -> None:
        times[state.step] = time.perf_counter()

    last = fit(job, world, watch=watch).state.step
    plan, first = plan_training(job.options, len(Batches.of(job.task, "train"))), last // 10
    return (plan.samples_seen(last) - plan.samples_seen(first)) / (times[last] - times[first])


def main() -> None:
    job = replace(load_job(), dtype="bfloat16")
    world = World(choose_devices(job.runtime))
    with using(job.kernels, job.dtype, world.device):
        rates = {
            "float32": samples_per_second(replace(job, dtype="float32"), world),
            "bfloat16": samples_per_second(job, world),
            "bare": figures(job, world.device)["bare"],
        }
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
