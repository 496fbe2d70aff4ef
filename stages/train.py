"""Train the task's model, and save it with all that `predict` needs."""

from stages.console import run, say
from stages.engine.distributed.launch import on_every_rank
from stages.engine.distributed.memory import keep_freed_memory
from stages.engine.distributed.precision import precision_name, using
from stages.engine.distributed.world import World
from stages.engine.training.checkpoints import claimed, experiment_folder
from stages.engine.training.job import load_job, load_options
from stages.pipeline.upgrade import add_evaluate_section


def train(world: World) -> None:
    # Lightning takes seconds to import, and a process that only starts the ranks needs none of it.
    from stages.engine.training.fit import fit
    from stages.engine.training.results import save_results
    from stages.engine.watching.curves import watching

    keep_freed_memory()
    job = load_job().with_useful_threads(world)
    precision = precision_name(job.dtype, world.device, job.tf32)
    say(f"train: {job.task_name} on {world}, in {precision}")
    with using(job.kernels, job.dtype, world.device):
        if world.rank > 0:
            fit(job, world)
            return
        with claimed(experiment_folder(job.runtime.checkpoints_path, job.identity())) as saved:
            with watching(job, saved.folder) as live:
                fitted = fit(job, world, saved, live, live.logger)
            save_results(job, world, fitted, saved.folder)
            saved.clear()
    add_evaluate_section()


def main() -> None:
    _, runtime, _ = load_options()  # before the ranks start, so that a mistake is told once
    on_every_rank("stages.train", runtime, train)


if __name__ == "__main__":
    run(main)
