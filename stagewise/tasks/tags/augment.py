"""More training documents for chosen or rare tags, written by a language model."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from string import Template
from typing import Any, Self

from pydantic import Field, model_validator

from stagewise.core import params
from stagewise.core.console import UserError, counted, listed, say, warn
from stagewise.io.json_records import read_json
from stagewise.io.text import text_blocks
from stagewise.tasks.tags.chat import Endpoint, Replies, Reply
from stagewise.tasks.tags.corpus import split_path
from stagewise.tasks.tags.review import Lines, Review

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
    repeat: int  # how many were ordered for the tag before it
    examples: list[Mapping[str, Any]]

    @property
    def labels(self) -> list[str]:
        return self.examples[0]["labels"]

    def prompt(self, template: Template) -> str:
        texts = [example["text"][:LONGEST_EXAMPLE] for example in self.examples]
        return template.safe_substitute(
            tag=self.tag, tags="; ".join(self.labels), examples="\n\n---\n\n".join(texts)
        )


def generate(settings: Augment, review: Review) -> tuple[Lines, str]:
    """Fetch the replies that are lacking. Return the documents, and a summary of the outcomes."""
    template = read_template(Path(settings.prompt))
    replies, kept = Replies(settings), review.kept
    reviewed = {*kept, *review.struck}
    orders: dict[str, Order] = {}
    prompts: dict[str, str] = {}  # that have no reply yet
    for order in plan_orders(settings):
        prompt = order.prompt(template)
        name = replies.name(prompt, order.repeat, reviewed)
        orders[name] = order
        if name not in reviewed and not replies.get(name):
            prompts[name] = prompt
    say(
        f"augment: will make {counted(len(prompts), 'call')} to {settings.model}; "
        f"{len(orders) - len(prompts):,} more are answered already"
    )
    if prompts:
        replies.fetch(prompts)

    lines: Lines = {}
    outcomes: Counter[str] = Counter()
    for name, order in orders.items():
        if name in review.struck:
            outcome = "struck"
        elif name in kept:
            outcome = "accepted"
            lines[name] = kept[name]
        else:
            outcome, text = judge(replies.get(name), order)
            if text:
                origin = {"id": name, "generated_by": settings.model, "for": order.tag}
                record = {**origin, "text": text, "labels": order.labels}
                lines[name] = json.dumps(record, ensure_ascii=False).encode()
        outcomes[outcome] += 1

    summary = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())
    if outcomes and not lines and not outcomes["struck"]:
        raise UserError(
            f"augment: no reply is usable ({summary}); read them in {replies.folder}, and change "
            "the prompt, augment.request or the model"
        )
    return lines, summary or "no tag has too few documents"


def read_template(path: Path) -> Template:
    template = Template("".join(text_blocks(path)).replace("\r\n", "\n"))
    used = set(template.get_identifiers())
    unknown = sorted(used - PLACEHOLDERS)
    if unknown or not used:
        found = listed(f"${name}" for name in unknown) or "no placeholder"
        raise UserError(f"{path}: has {found}; use $tag, $tags and $examples, and $$ for a dollar")
    return template


def plan_orders(settings: Augment) -> list[Order]:
    """Order documents for the tags in turn, up to `max_calls`, each with its real examples."""
    wanted = _shortfalls(settings)
    total = sum(wanted.values())
    if total > settings.max_calls:
        warn(f"{total:,} documents are wanted; augment.max_calls stops at {settings.max_calls:,}")
    turns = list(islice(_round_robin(wanted), settings.max_calls))

    pools: dict[str, list[Mapping[str, Any]]] = {tag: [] for tag, _ in turns}
    for document in read_json(split_path("train"), lambda record, _: record):
        for tag in document["labels"]:
            if tag in pools and len(pools[tag]) < POOL:
                pools[tag].append(document)

    orders = []
    for tag, repeat in turns:
        start = repeat % len(pools[tag])
        rotated = pools[tag][start:] + pools[tag][:start]
        orders.append(Order(tag, repeat, rotated[: settings.examples]))
    return orders


def _shortfalls(settings: Augment) -> dict[str, int]:
    """Count how many documents each tag is to get, the rarest first."""
    counts: Counter[str] = Counter()
    for tags in read_json(split_path("train"), lambda record, _: record["labels"]):
        counts.update(tags)
    for tag in settings.tags:
        if tag not in counts:
            hint = params.suggest(tag, counts)
            raise UserError(f"params.yaml: augment.tags: no training document has {tag!r}{hint}")

    named = dict.fromkeys(settings.tags, settings.per_tag)
    wanted = {}
    for tag in sorted(counts, key=lambda tag: (counts[tag], tag)):
        if count := max(named.get(tag, 0), settings.min_examples - counts[tag]):
            wanted[tag] = count
    return wanted


def _round_robin(wanted: Mapping[str, int]) -> Iterator[tuple[str, int]]:
    for repeat in range(max(wanted.values(), default=0)):
        for tag, count in wanted.items():
            if repeat < count:
                yield tag, repeat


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
        text.encode()  # fails on half a character, which JSON can spell
    except (ValueError, LookupError, TypeError, AttributeError):
        return "malformed", ""
    if APOLOGY.match(text):
        return "refused", ""
    if len(text.split()) < FEWEST_WORDS:
        return "too short", ""
    if any(_single_spaced(text) in _single_spaced(example["text"]) for example in order.examples):
        return "copied", ""
    return "accepted", text


def _single_spaced(text: str) -> str:
    return " ".join(text.split())
