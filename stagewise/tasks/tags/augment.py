"""Have a language model write more training documents for chosen or rare tags."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from string import Template
from typing import Any, Self

from pydantic import Field, model_validator

from stagewise.core import params
from stagewise.core.console import UserError, counted, listed, say, warn
from stagewise.io.json_records import read_json
from stagewise.io.text import text_blocks
from stagewise.tasks.tags.chat import Endpoint, Replies, Reply
from stagewise.tasks.tags.corpus import GENERATED, documents_of

PLACEHOLDERS = {"tag", "tags", "examples"}
POOL = 20  # real documents of a tag, which its prompts take in turn
LONGEST_EXAMPLE = 4000  # characters
FEWEST_WORDS = 5
FENCE = re.compile(r"\A\s*```(?:json)?|```\s*\Z")
APOLOGY = re.compile(r"\W*(I.m sorry|I am sorry|Sorry,|I can.?t |I cannot|I.m unable|As an AI)")


class Augment(Endpoint):
    tags: list[str] = Field([], description="Tags to write per_tag new documents for.")
    per_tag: int = Field(10, ge=1, description="New documents for each of those tags.")
    min_examples: int = Field(0, ge=0, description="Top every tag up to this many documents.")
    prompt: str = Field(
        "prompt.txt",
        min_length=1,
        description="The file with the prompt, which may use $tag, $tags and $examples.",
    )
    examples: int = Field(2, ge=1, le=POOL, description="Real training documents in a prompt.")
    max_calls: int = Field(
        200, ge=1, description="The most documents to ask for; the rarest tags go first."
    )

    @model_validator(mode="after")
    def _has_a_purpose(self) -> Self:
        if self.model and not (self.tags or self.min_examples):
            raise ValueError("with a model, give tags or min_examples")
        if not self.model and (self.tags or self.min_examples):
            raise ValueError("tags and min_examples need a model")
        return self


@dataclass(frozen=True)
class Order:
    """A request for one document. It gets all tags of the first example, as a real one would."""

    tag: str
    repeat: int
    examples: list[Mapping[str, Any]]

    def prompt(self, template: Template) -> str:
        texts = "\n\n---\n\n".join(it["text"][:LONGEST_EXAMPLE] for it in self.examples)
        tags = "; ".join(self.examples[0]["labels"])
        return template.safe_substitute(tag=self.tag, tags=tags, examples=texts)


def read_template(path: Path) -> Template:
    template = Template("".join(text_blocks(path)).replace("\r\n", "\n"))
    used = set(template.get_identifiers())
    if not used or used - PLACEHOLDERS:
        held = listed(f"${name}" for name in sorted(used - PLACEHOLDERS)) or "no placeholder"
        raise UserError(f"{path}: has {held}; use $tag, $tags and $examples, and $$ for a dollar")
    return template


def shortfalls(settings: Augment) -> dict[str, int]:
    """Count how many documents each tag is to get, the rarest first."""
    per_document = read_json(documents_of("train"), lambda record, _: record["labels"])
    counts: Counter[str] = Counter(tag for tags in per_document for tag in tags)
    for tag in (tag for tag in settings.tags if tag not in counts):
        hint = params.suggest(tag, counts)
        raise UserError(f"params.yaml: augment.tags: no training document has {tag!r}{hint}")
    named = dict.fromkeys(settings.tags, settings.per_tag)
    wanted = {
        tag: max(named.get(tag, 0), settings.min_examples - counts[tag])
        for tag in sorted(counts, key=lambda tag: (counts[tag], tag))
    }
    return {tag: number for tag, number in wanted.items() if number}


def in_turns(wanted: Mapping[str, int]) -> Iterator[tuple[str, int]]:
    for repeat in count():
        if not (tags := [tag for tag, number in wanted.items() if number > repeat]):
            return
        yield from ((tag, repeat) for tag in tags)


def orders(settings: Augment) -> list[Order]:
    wanted = shortfalls(settings)
    if (total := sum(wanted.values())) > settings.max_calls:
        warn(f"{total:,} documents are wanted; augment.max_calls stops at {settings.max_calls:,}")
    turns = list(islice(in_turns(wanted), settings.max_calls))
    pools: dict[str, list[Mapping[str, Any]]] = {tag: [] for tag, _ in turns}
    for record in read_json(documents_of("train"), lambda record, _: record):
        for tag in record["labels"]:
            if tag in pools and len(pools[tag]) < POOL:
                pools[tag].append(record)
    shown = {tag: min(settings.examples, len(pool)) for tag, pool in pools.items()}
    return [
        Order(tag, repeat, (2 * pools[tag])[repeat % len(pools[tag]) :][: shown[tag]])
        for tag, repeat in turns
    ]


def judge(reply: Reply | None, order: Order) -> tuple[str, str]:
    """Judge a reply, and return the outcome, with the text if that is "accepted"."""
    if reply is None:
        return "not a chat completion", ""
    content = str(reply["content"])
    if reply["refusal"] or reply["finish_reason"] == "content_filter" or APOLOGY.match(content):
        return "refused", ""
    if reply["finish_reason"] == "length":
        return "cut off", ""
    try:
        text = json.loads(FENCE.sub("", content), strict=False)["text"].strip()
        text.encode()
    except (ValueError, LookupError, TypeError, AttributeError):
        return "malformed", ""
    if APOLOGY.match(text):
        return "refused", ""
    if len(text.split()) < FEWEST_WORDS:
        return "too short", ""
    if any(" ".join(text.split()) in " ".join(it["text"].split()) for it in order.examples):
        return "copied", ""
    return "accepted", text


def generate(
    settings: Augment, review_kept: Mapping[str, bytes], struck: set[str]
) -> dict[str, bytes]:
    """Fetch the replies that are lacking, and return the lines of the file by their id."""
    template, replies = read_template(Path(settings.prompt)), Replies(settings)
    reviewed = {*review_kept, *struck}
    by_name = {
        replies.name(it.prompt(template), it.repeat, reviewed): it for it in orders(settings)
    }
    open_names = [name for name in by_name if name not in reviewed]
    calls = {name: by_name[name].prompt(template) for name in open_names if not replies.get(name)}
    say(
        f"augment: will make {counted(len(calls), 'call')} to {settings.model}; "
        f"{len(by_name) - len(calls):,} more are answered already"
    )
    if calls:
        replies.fetch(calls)

    lines: dict[str, bytes] = {}
    outcomes: Counter[str] = Counter()
    for name, order in by_name.items():
        if name in struck:
            outcome = "struck"
        elif name in review_kept:
            outcome, lines[name] = "accepted", review_kept[name]
        else:
            outcome, text = judge(replies.get(name), order)
            if text:
                labels = order.examples[0]["labels"]
                marks = {"id": name, "generated_by": settings.model, "for": order.tag}
                record = {**marks, "text": text, "labels": labels}
                lines[name] = json.dumps(record, ensure_ascii=False).encode()
        outcomes[outcome] += 1
    summary = ", ".join(f"{number:,} {outcome}" for outcome, number in outcomes.most_common())
    if outcomes and not outcomes["accepted"] + outcomes["struck"]:
        raise UserError(
            f"augment: no reply is usable ({summary}); read them in {replies.folder}, and change "
            "the prompt, augment.request or the model"
        )
    say(f"augment: {summary or 'no tag has too few documents'} → {GENERATED}")
    return lines
