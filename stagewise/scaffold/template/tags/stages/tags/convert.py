"""Turn the user's records into documents, each once, split into train, valid and test."""

from contextlib import nullcontext
from dataclasses import asdict

from stagewise import run
from stagewise.core import params
from stagewise.core.console import say
from stagewise.core.files import atomic_folder
from stagewise.io.text import Rejects, setting_aside
from stagewise.tasks.tags.convert import FORMAT, SET_ASIDE, account_for, outcomes, write_splits
from stagewise.tasks.tags.corpus import DOCUMENTS, FIELDS
from stagewise.tasks.tags.ingest.settings import HINT, NEEDED, Convert, Fields
from stagewise.tasks.tags.ingest.splitting import split_documents
from stagewise.tasks.tags.ingest.survey import survey_source


def main() -> None:
    survey = survey_source(params.load("convert", Convert))
    settings = survey.settings
    with atomic_folder(DOCUMENTS) as folder:
        aside = setting_aside(folder / SET_ASIDE, shown_as=DOCUMENTS / SET_ASIDE)
        with aside if settings.set_aside else nullcontext(Rejects(HINT)) as rejects:
            done = write_splits(folder, outcomes(survey, rejects), survey)
        account_for(done, survey)
        twins, summary = split_documents(folder, done.texts, done.ids, settings)
        fields = settings.model_dump(include=set(Fields.model_fields)) | {NEEDED: survey.needed}
        described = {"fields": fields, "split": settings.split, "twins": asdict(twins)}
        FORMAT.write_json(folder / FIELDS.name, described, None)
    say(f"convert: {summary} → {DOCUMENTS}")


if __name__ == "__main__":
    run(main)
