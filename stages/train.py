"""Train the task's model, and save it with all that `predict` needs."""

from stages.console import run, say
from stages.engine.distributed.launch import on_every_rank
from stages.engine.distributed.memory import keep_freed_memory
from stages.engine.distributed.precision import precision_name
from stages.engine.distributed.world import World
from stages.engine.training.checkpoints import claimed, experiment_folder
from stages.engine.training.job import load_job, load_options
from stages.pipeline.upgrade import add_evaluate_section


def train(world: World) -> None:
    # Lightning takes seconds to import, and a process that only starts the ranks needs none of it.
    from stages.engine.training.fit import fit
    from stages.engine.training.results import save_results

    keep_freed_memory()
    job = load_job()
    say(f"train: {job.task_name} on {world}, in {precision_name(job.dtype, world.device)}")
    if world.rank > 0:
        fit(job, world)
        return
    with claimed(experiment_folder(job.runtime.checkpoints_path, job.identity())) as checkpoints:
        save_results(job, world, fit(job, world, checkpoints), checkpoints.folder)
        checkpoints.clear()
    add_evaluate_section()


def main() -> None:
    _, runtime, _ = load_options()  # before the ranks start, so that a mistake is told once
    on_every_rank("stages.train", runtime, train)


if __name__ == "__main__":
    run(main)
