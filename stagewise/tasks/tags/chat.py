"""Asking a language model through an OpenAI-compatible endpoint, and never paying twice."""

import hashlib
import json
import os
import threading
import time
from collections.abc import Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from pydantic import Field

from stagewise.core.console import UserError, import_extra, progress
from stagewise.core.files import Format
from stagewise.core.params import Section
from stagewise.pipeline.inputs import real_project

FORMAT = Format("stagewise.reply", 1)
KEY = "OPENAI_API_KEY"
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
Reply = Mapping[str, Any]  # content, refusal and finish_reason


class Endpoint(Section):
    model: str | None = Field(None, description="The language model. null switches augment off.")
    base_url: str | None = Field(
        None, description=f"An OpenAI-compatible endpoint; null is OpenAI's. The key is ${KEY}."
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


class Replies:
    """The stored replies, under the real project, where temporary experiments find them too."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.folder = real_project() / "replies"

    def name(self, prompt: str, repeat: int, reviewed: Container[str]) -> str:
        """Name a reply by a hash of what was asked.

        One that was paid for under another spelling of the same request keeps the name it has.
        """
        request = self.endpoint.request
        spellings = [request, {SYNONYMS.get(key, key): value for key, value in request.items()}]
        if request == DEFAULT_REQUEST:
            spellings.append(FORMER_REQUEST)
        for spelling in spellings:
            name = self._hash(spelling, prompt, repeat)
            if name in reviewed or self.get(name):
                return name
        return self._hash(request, prompt, repeat)

    def _hash(self, request: Mapping[str, Any], prompt: str, repeat: int) -> str:
        asked = [self.endpoint.model, request, prompt, repeat]
        return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:24]

    def get(self, name: str) -> Reply | None:
        path = self.folder / f"{name}.json"
        try:
            reply = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        FORMAT.require(reply, path)
        return dict(reply)

    def fetch(self, prompts: Mapping[str, str]) -> None:
        """Ask for replies by name. Each is stored as it comes, even if a failure ends the rest."""
        client = _Client(self.endpoint)
        self.folder.mkdir(exist_ok=True)

        def ask(name: str) -> None:
            if reply := client.call(prompts[name]):
                FORMAT.write_json(self.folder / f"{name}.json", reply, indent=None)

        with ThreadPoolExecutor(self.endpoint.concurrency) as pool:
            try:
                calls = as_completed([pool.submit(ask, name) for name in prompts])
                for call in progress(calls, "augment", len(prompts), "call"):
                    call.result()
            finally:
                client.stopped.set()


class _Client:
    """Calls the endpoint at its pace, from any number of threads."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.openai = openai = import_extra("openai", "augment.model")
        self.key = os.environ.get(KEY, "").strip()
        if not self.key and not endpoint.base_url:
            raise UserError(f"augment.model needs a key in ${KEY}, or a server in augment.base_url")
        self.endpoint = endpoint
        self.stopped = threading.Event()
        self._lock = threading.Lock()
        self._next_call = 0.0  # the earliest time for it
        # The client retries, backing off or waiting up to two minutes if the server asks.
        self.api = openai.OpenAI(
            api_key=self.key or "none",
            base_url=endpoint.base_url,
            max_retries=endpoint.retries,
            timeout=endpoint.timeout,
            http_client=openai.DefaultHttpxClient(event_hooks={"request": [self._pace]}),
        )

    def call(self, prompt: str) -> Reply | None:
        """Ask once. Return None if the run is stopping, or if what came is no chat completion."""
        if self.stopped.is_set():
            return None
        messages: Sequence[Any] = [{"role": "user", "content": prompt}]
        try:
            response = self.api.chat.completions.with_raw_response.create(
                model=str(self.endpoint.model), messages=messages, extra_body=self.endpoint.request
            )
        except self.openai.APIError as error:
            if error.code == "content_filter":
                return {"content": None, "refusal": None, "finish_reason": error.code}
            self.stopped.set()
            cause = error.message.replace(self.key, "…") if self.key else error.message
            raise UserError(
                f"augment: {self.api.base_url.host} failed: {cause[:300]} (the replies so far "
                "are kept, so run it again to go on)"
            ) from None
        try:
            choice = json.loads(response.text)["choices"][0]
            message = {key: choice["message"].get(key) for key in ("content", "refusal")}
        except (ValueError, LookupError, TypeError, AttributeError):
            return None
        return {**message, "finish_reason": choice.get("finish_reason")}

    def _pace(self, _request: object) -> None:
        if rate := self.endpoint.requests_per_minute:
            with self._lock:
                time.sleep(max(self._next_call - time.monotonic(), 0))
                self._next_call = time.monotonic() + 60 / rate
