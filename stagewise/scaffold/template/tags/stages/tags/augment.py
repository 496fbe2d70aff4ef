"""Have a language model write more training documents for chosen or rare tags."""

from stagewise import run, say
from stagewise.core import params
from stagewise.tasks.tags.augment import Augment, generate
from stagewise.tasks.tags.corpus import GENERATED
from stagewise.tasks.tags.review import read_review


def main() -> None:
    settings = params.load("augment", Augment)
    review = read_review()
    if not settings.model:
        review.save({})  # keeps the lines that you added, and shelves the generated ones
        say("augment: off")
        return
    documents, summary = generate(settings, review)
    review.save(documents)
    say(f"augment: {summary} → {GENERATED}")


if __name__ == "__main__":
    run(main)
