"""Choose labels and terms from train, and write every split as shards of numbers."""

from stagewise import run, say
from stagewise.core import params
from stagewise.core.console import counted
from stagewise.core.files import atomic_folder
from stagewise.tasks.tags.corpus import TOKENS
from stagewise.tasks.tags.tokenize import Tokenize, choose_vocabulary, write_tokens


def main() -> None:
    settings = params.load("tokenize", Tokenize)
    vocabulary = choose_vocabulary(settings)
    with atomic_folder(TOKENS) as folder:
        documents = write_tokens(folder, vocabulary)
    say(
        f"tokenize: {counted(documents, 'document')}, with "
        f"{counted(len(vocabulary.labels), 'label')} and {vocabulary.tokenizer.size:,} kinds of "
        f"token → {TOKENS}"
    )


if __name__ == "__main__":
    run(main)
