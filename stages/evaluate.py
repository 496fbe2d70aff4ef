"""Score the model on the test split, beside the task's baseline and rival."""

from stagewise import run, say
from stagewise.core.files import atomic_folder, transaction
from stagewise.core.metric_files import PLOTS
from stagewise.evaluation.testing import save_scores, score_units, with_rival
from stagewise.training.devices import load_runtime
from stagewise.training.launch import on_every_rank
from stagewise.training.model_file import MODEL, load_model
from stagewise.training.ranks import World


def evaluate(world: World) -> None:
    trained = load_model(MODEL)
    say(f"evaluate: on {world}, in {trained.precision(world.device)}")
    with trained.ready(world.device), transaction():
        evaluation = trained.task.evaluation(trained.model)
        scores = score_units(evaluation, world)
        if world.rank == 0:
            scores = with_rival(evaluation, scores)
            with atomic_folder(PLOTS) as folder:
                evaluation.draw(scores.totals, folder)
            save_scores(evaluation, scores, trained.debug)


def main() -> None:
    on_every_rank("stages.evaluate", load_runtime(), evaluate)


if __name__ == "__main__":
    run(main)
