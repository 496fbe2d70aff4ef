"""Have a language model write more training documents for chosen or rare tags."""

from stagewise import run
from stagewise.core import params
from stagewise.core.console import say
from stagewise.tasks.tags.augment import Augment, generate
from stagewise.tasks.tags.review import read_review


def main() -> None:
    settings, review = params.load("augment", Augment), read_review()
    if not settings.model:
        say("augment: off")
    kept = review.generated | review.in_file
    review.save(generate(settings, kept, review.struck) if settings.model else {})


if __name__ == "__main__":
    run(main)
