"""Score the model on the test split, beside the task's baseline and rival."""

from stagewise import run, say
from stagewise.core.files import transaction
from stagewise.evaluation.folds import save_fold
from stagewise.evaluation.pictures import save_pictures
from stagewise.evaluation.privacy import load_disclosure
from stagewise.evaluation.testing import save_scores, score_units, with_rival
from stagewise.training.devices import load_runtime
from stagewise.training.launch import on_every_rank
from stagewise.training.model_file import MODEL, load_model
from stagewise.training.ranks import World


def evaluate(world: World) -> None:
    trained, disclosure = load_model(MODEL), load_disclosure()
    say(f"evaluate: on {world}, in {trained.precision(world.device)}")
    with trained.ready(world.device), transaction():
        evaluation = trained.task.evaluation(trained.model)
        scores = score_units(evaluation, world)
        if world.rank == 0:
            scores = with_rival(evaluation, scores)
            if trained.task.fold:
                save_fold(evaluation, scores, trained.debug)
            else:
                save_scores(evaluation, scores, trained.debug, disclosure)
                save_pictures(evaluation, scores, disclosure)


def main() -> None:
    on_every_rank("stages.evaluate", load_runtime(), evaluate)


if __name__ == "__main__":
    run(main)
