"""Turn the user's records into documents, each once, split into train, valid and test."""

from stagewise import run, say
from stagewise.core import params
from stagewise.core.files import atomic_folder
from stagewise.tasks.tags.convert import write_documents, write_fields
from stagewise.tasks.tags.corpus import DOCUMENTS
from stagewise.tasks.tags.ingest.settings import Convert
from stagewise.tasks.tags.ingest.splitting import split_documents
from stagewise.tasks.tags.ingest.survey import survey_source


def main() -> None:
    settings = params.load("convert", Convert)
    survey = survey_source(settings)
    with atomic_folder(DOCUMENTS) as folder:
        hashes = write_documents(folder, survey)
        twins, summary = split_documents(folder, hashes, settings)
        write_fields(folder, survey, twins)
    say(f"convert: {summary} → {DOCUMENTS}")


if __name__ == "__main__":
    run(main)
