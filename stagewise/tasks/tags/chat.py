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
        self.endpoint, self.folder = endpoint, real_project() / "replies"

    def name(self, prompt: str, repeat: int, reviewed: Container[str]) -> str:
        """Name a reply by what was asked, or as it was named when the same had other words."""
        request = self.endpoint.request
        alike = [request, {SYNONYMS.get(key, key): it for key, it in request.items()}]
        alike += [FORMER_REQUEST] if request == DEFAULT_REQUEST else []
        names = [self._hash(it, prompt, repeat) for it in alike]
        return next((it for it in names if it in reviewed or self.get(it)), names[0])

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
        caller = _Caller(self.endpoint)
        self.folder.mkdir(exist_ok=True)

        def ask(name: str) -> None:
            if reply := caller.call(prompts[name]):
                FORMAT.write_json(self.folder / f"{name}.json", reply, indent=None)

        with ThreadPoolExecutor(self.endpoint.concurrency) as pool:
            try:
                calls = as_completed([pool.submit(ask, name) for name in prompts])
                for call in progress(calls, "augment", len(prompts), "call"):
                    call.result()
            finally:
                caller.stopped.set()


class _Caller:
    def __init__(self, endpoint: Endpoint) -> None:
        self.openai = openai = import_extra("openai", "augment.model")
        self.key = os.environ.get(KEY, "").strip()
        if not self.key and not endpoint.base_url:
            raise UserError(f"augment.model needs a key in ${KEY}, or a server in augment.base_url")
        self.endpoint, self.stopped = endpoint, threading.Event()
        self._turn, self._next = threading.Lock(), 0.0
        # The client retries, backing off or waiting up to two minutes if the server asks.
        self.client = openai.OpenAI(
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
            response = self.client.chat.completions.with_raw_response.create(
                model=str(self.endpoint.model), messages=messages, extra_body=self.endpoint.request
            )
        except self.openai.APIError as error:
            if error.code == "content_filter":
                return {"content": None, "refusal": None, "finish_reason": error.code}
            self.stopped.set()
            cause = error.message.replace(self.key, "…") if self.key else error.message
            raise UserError(
                f"augment: {self.client.base_url.host} failed: {cause[:300]} (the replies so far "
                "are kept, so run it again to go on)"
            ) from None
        try:
            choice = json.loads(response.text)["choices"][0]
            said = {key: choice["message"].get(key) for key in ("content", "refusal")}
        except (ValueError, LookupError, TypeError, AttributeError):
            return None
        return {**said, "finish_reason": choice.get("finish_reason")}

    def _pace(self, _request: object) -> None:
        if rate := self.endpoint.requests_per_minute:
            with self._turn:
                time.sleep(max(self._next - time.monotonic(), 0))
                self._next = time.monotonic() + 60 / rate
