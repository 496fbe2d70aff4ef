"""Train the task's model, and save it with all that `predict` needs."""

from stages import params
from stages.console import run, say
from stages.engine.launch import on_every_rank
from stages.engine.memory import keep_freed_memory
from stages.engine.options import Amp, Train
from stages.engine.precision import precision_name
from stages.engine.runtime import Runtime
from stages.engine.world import World


def train(world: World) -> None:
    # Lightning takes seconds to import, and a process that only starts the ranks needs none of it.
    from stages.engine.checkpoints import claimed, experiment_folder
    from stages.engine.fit import fit
    from stages.engine.results import save_results
    from stages.engine.run import load_run

    keep_freed_memory()
    job = load_run()
    say(f"train: {job.task_name} on {world}, in {precision_name(job.dtype, world.device)}")
    if world.rank > 0:
        fit(job, world)
        return
    with claimed(experiment_folder(job.runtime.checkpoints_path, job.identity())) as checkpoints:
        save_results(job, world, fit(job, world, checkpoints), checkpoints.folder)
        checkpoints.clear()


def main() -> None:
    params.load("train", Train)  # so that a mistake is told once, and before the ranks start
    params.load("amp", Amp)
    on_every_rank("stages.train", params.load("runtime", Runtime), train)


if __name__ == "__main__":
    run(main)
