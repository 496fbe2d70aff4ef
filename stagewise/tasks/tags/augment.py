"""More training documents for chosen or rare tags, written by a language model."""

import hashlib
import json
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from string import Template
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from stagewise.core.console import UserError, counted, import_extra, listed, progress, say, warn
from stagewise.core.files import Format
from stagewise.core.nesting import parse_json
from stagewise.core.params import Section, suggest
from stagewise.core.redaction import masked_urls
from stagewise.io.json_records import read_json
from stagewise.io.text import text_blocks
from stagewise.pipeline.inputs import real_project
from stagewise.tasks.tags.corpus import split_path
from stagewise.tasks.tags.review import Lines, Review

FORMAT = Format("stagewise.reply", 1)
KEY, URL = "OPENAI_API_KEY", "OPENAI_BASE_URL"  # the client reads the second by itself
DEFAULT_REQUEST = {
    "temperature": 1.0,
    "max_completion_tokens": 4000,  # a model's reasoning counts too
    "response_format": {"type": "json_object"},
}
# The default of 0.3.0, by which replies that were bought with it are still named.
FORMER_REQUEST = {
    "temperature": 1.0,
    "max_tokens": 1000,
    "response_format": {"type": "json_object"},
}
SYNONYMS = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
PLACEHOLDERS = {"tag", "tags", "examples"}
POOL = 20  # real documents of a tag, which its prompts take in turn
LONGEST_EXAMPLE = 4000  # characters
FEWEST_WORDS = 5
FENCE = re.compile(r"\A\s*```(?:json)?|```\s*\Z")
APOLOGY = re.compile(r"\W*(I.m sorry|I am sorry|Sorry,|I can.?t |I cannot|I.m unable|As an AI)")
END_OF_THINKING = re.compile(r"</think(?:ing)?>")
# The statuses that one prompt can cause, and the codes which say that it has.
REJECTIONS = 400, 403, 413, 422
POLICY_CODES = "invalid_prompt", "content_filter", "content_policy_violation"
FAILED, REJECTED = "error", "rejected"  # as a finish_reason; the second is no endpoint's
EMPTY_REPLY: dict[str, Any] = {"content": None, "refusal": None}
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 8  # seconds before a retry

Reply = Mapping[str, Any]  # content, refusal and finish_reason; and without an answer, its cause


class Augment(Section):
    model: str | None = Field(None, description="The language model. null switches augment off.")
    base_url: str | None = Field(
        None,
        description=f"An OpenAI-compatible endpoint; null is ${URL}, or else OpenAI's. The key is "
        f"${KEY}.",
    )
    request: dict[str, Any] = Field(
        DEFAULT_REQUEST, description="Further fields of each request, as the endpoint names them."
    )
    concurrency: int = Field(1, ge=1, le=256, description="The most calls to make at once.")
    requests_per_minute: float | None = Field(
        None, gt=0, description="The most calls in a minute; null sets no limit."
    )
    retries: int = Field(5, ge=0, description="Times to repeat a failed or rate-limited call.")
    timeout: float = Field(300, gt=0, description="Seconds to wait for a reply.")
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

    @field_validator("base_url")
    @classmethod
    def _holds_no_secret(cls, url: str | None) -> str | None:
        if url and masked_urls(url) != url:
            raise ValueError(
                "it holds a password or key, which git would keep in params.yaml and dvc.lock. "
                f"Put a key in ${KEY}. For a password, put the whole URL in ${URL}, and null here"
            )
        return url

    @model_validator(mode="after")
    def _has_a_purpose(self) -> Self:
        if self.model and not (self.tags or self.min_examples):
            raise ValueError("with a model, give tags or min_examples")
        if not self.model and (self.tags or self.min_examples):
            raise ValueError("tags and min_examples need a model")
        return self


class Replies:
    """The replies, stored so that none is paid for twice, even by a temporary experiment."""

    def __init__(self, settings: Augment) -> None:
        self.settings = settings
        self.folder = real_project() / "replies"

    def name(self, prompt: str, repeat: int, reviewed: Container[str]) -> str:
        """Name a reply by a hash of what was asked.

        One that was paid for under another spelling of the same request keeps the name it has.
        """
        request = self.settings.request
        spellings = [request, {SYNONYMS.get(key, key): value for key, value in request.items()}]
        if request == DEFAULT_REQUEST:
            spellings.append(FORMER_REQUEST)
        names = []
        for spelling in spellings:
            asked = json.dumps([self.settings.model, spelling, prompt, repeat], sort_keys=True)
            names.append(hashlib.sha256(asked.encode()).hexdigest()[:24])
        return next((name for name in names if name in reviewed or self.get(name)), names[0])

    def get(self, name: str) -> Reply | None:
        path = self.folder / f"{name}.json"
        try:
            reply = parse_json(path.read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        FORMAT.require(reply, path)
        return None if reply["finish_reason"] == FAILED else reply  # which 0.5.0 stored

    def put(self, name: str, reply: Reply) -> None:
        FORMAT.write_json(self.folder / f"{name}.json", reply, indent=None)

    def fetch(self, prompts: Mapping[str, str], harmless: str) -> dict[str, Reply]:
        """Ask for replies by name. Each is stored as it comes, even if a failure ends the rest.

        Those in which the endpoint rejected the prompt, or failed on it, are returned instead.
        """
        client, unanswered = _Client(self.settings, harmless), {}
        self.folder.mkdir(exist_ok=True)

        def ask(name: str) -> None:
            reply = client.ask(prompts[name])
            if reply and reply["finish_reason"] in (FAILED, REJECTED):
                unanswered[name] = reply
            elif reply:
                self.put(name, reply)

        with ThreadPoolExecutor(self.settings.concurrency) as pool:
            try:
                calls = as_completed([pool.submit(ask, name) for name in prompts])
                for call in progress(calls, "augment", len(prompts), "call"):
                    call.result()
            finally:
                client.stopped.set()
        return unanswered


class _Client:
    """Calls the endpoint at its pace, from any number of threads."""

    def __init__(self, settings: Augment, harmless: str) -> None:
        self.openai = import_extra("openai", "augment.model")
        self.key = os.environ.get(KEY, "").strip()
        if not (self.key or settings.base_url or os.environ.get(URL)):
            raise UserError(f"augment.model needs a key in ${KEY}, or a server in augment.base_url")
        self.settings, self.harmless = settings, harmless
        self._causes_in_prompts: set[str] = set()
        self._checking = threading.Lock()
        self.stopped = threading.Event()
        self._lock = threading.Lock()
        self._next_call = 0.0  # the earliest time for it
        # The client retries, backing off or waiting up to two minutes if the server asks.
        self.api = self.openai.OpenAI(
            api_key=self.key or "none",
            base_url=settings.base_url,
            max_retries=settings.retries,
            timeout=settings.timeout,
            http_client=self.openai.DefaultHttpxClient(event_hooks={"request": [self._pace]}),
        )

    def ask(self, prompt: str) -> Reply | None:
        """Return None if the run is stopping, or if what came is no chat completion."""
        reply = self._call_until_finished(prompt)
        if reply and "cause" in reply and reply.get("code") not in POLICY_CODES:
            self._require_working_endpoint(reply["cause"])
        return reply

    def _require_working_endpoint(self, cause: str) -> None:
        """Stop if a harmless prompt fares no better. Endpoints have no common code for that."""
        kind = re.sub(r"\w*\d\w*", "", cause)  # without counts of tokens, and ids of requests
        with self._checking:
            if kind not in self._causes_in_prompts:
                reply = self._call_until_finished(self.harmless)
                if reply and "cause" in reply:
                    raise self._stop(reply["cause"])
                self._causes_in_prompts.add(kind)

    def _call_until_finished(self, prompt: str) -> Reply | None:
        """Repeat a call that failed after its status was sent, which the library does not."""
        reply = self._call(prompt)
        for attempt in range(self.settings.retries):
            if not reply or reply["finish_reason"] != FAILED:
                break
            self.stopped.wait(min(FIRST_PAUSE * 2**attempt, LONGEST_PAUSE))
            reply = self._call(prompt)
        return reply

    def _call(self, prompt: str) -> Reply | None:
        if self.stopped.is_set():
            return None
        messages = [{"role": "user", "content": prompt}]
        try:
            response = self.api.chat.completions.with_raw_response.create(
                model=self.settings.model, messages=messages, extra_body=self.settings.request
            )
        except self.openai.APIError as error:
            cause = error.message.replace(self.key, "…") if self.key else error.message
            if getattr(error, "status_code", None) not in REJECTIONS:
                raise self._stop(cause) from None
            return EMPTY_REPLY | {"finish_reason": REJECTED, "code": error.code, "cause": cause}
        try:
            choice = parse_json(response.text)["choices"][0]
            if choice.get("finish_reason") == FAILED:
                return EMPTY_REPLY | {"finish_reason": FAILED, "cause": "finish_reason: error"}
            message = {key: choice["message"].get(key) for key in EMPTY_REPLY}
        except (ValueError, LookupError, TypeError, AttributeError):
            return None
        return {**message, "finish_reason": choice.get("finish_reason")}

    def _stop(self, cause: str) -> UserError:
        self.stopped.set()
        return UserError(
            f"augment: {self.api.base_url.host} failed: {cause[:300]} (the replies so far "
            "are kept, so run it again to go on)"
        )

    def _pace(self, _request: object) -> None:
        if rate := self.settings.requests_per_minute:
            with self._lock:
                time.sleep(max(self._next_call - time.monotonic(), 0))
                self._next_call = time.monotonic() + 60 / rate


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


HARMLESS = Order("gardening", 0, [{"text": "Roses like sun.", "labels": ["gardening"]}])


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
    unanswered = replies.fetch(prompts, HARMLESS.prompt(template)) if prompts else {}
    for name, reply in unanswered.items():
        if len(unanswered) == len(orders):  # so the cause may lie in the settings
            raise UserError(f"augment: no prompt was answered: {reply['cause'][:300]}")
        if reply["finish_reason"] == REJECTED:
            replies.put(name, reply)

    lines: Lines = {}
    outcomes: Counter[str] = Counter()
    for name, order in orders.items():
        if name in review.struck:
            outcome = "struck"
        elif name in kept:
            outcome = "accepted"
            lines[name] = kept[name]
        else:
            outcome, text = judge(unanswered.get(name) or replies.get(name), order)
            if text:
                origin = {"id": name, "generated_by": settings.model, "for": order.tag}
                record = {**origin, "text": text, "labels": order.labels}
                record["examples"] = [example["id"] for example in order.examples]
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
            hint = suggest(tag, counts)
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
    if reply["finish_reason"] == FAILED:
        return "failed at the endpoint", ""
    if reply["refusal"] or reply["finish_reason"] in (REJECTED, "content_filter"):
        return "refused", ""
    # The answer follows any thinking. Either of them may mention the tag that ends that.
    content = str(reply["content"])
    answers = [content, *(content[end.end() :] for end in END_OF_THINKING.finditer(content))]
    text = next((text for text in map(_text_in, answers) if text is not None), None)
    if APOLOGY.match(answers[-1] if text is None else text):
        return "refused", ""
    if reply["finish_reason"] == "length":
        return "cut off", ""
    if text is None:
        return "malformed", ""
    if len(text.split()) < FEWEST_WORDS:
        return "too short", ""
    if any(_single_spaced(text) in _single_spaced(example["text"]) for example in order.examples):
        return "copied", ""
    return "accepted", text


def _text_in(answer: str) -> str | None:
    try:
        text = parse_json(FENCE.sub("", answer), strict=False)["text"].strip()
        text.encode()  # fails on half a character, which JSON can spell
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    return text


def _single_spaced(text: str) -> str:
    return " ".join(text.split())
