"""Speaking to a vLLM server over HTTP: its adapters, and completions in token ids."""

import re
import time
from collections.abc import Callable
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any

import httpx2

from src.errors import first_line

Json = dict[str, Any]

OPEN_REQUESTS = 256
ANSWER_SECONDS = 120  # for anything but a completion
CLOSING_SECONDS = 5.0  # for unloading, which may come after the server has hung
MOMENT_SECONDS = 0.05  # the longest wait in `finished`, whose caller also has RL environments to poll
PROGRESS_POLL_SECONDS = 2.0
STALL_SECONDS = 300.0  # without a new token, after which the server counts as hung
STALL_SECONDS_WHEN_STOPPING = 5.0
SHOWN_REFUSAL = 300  # characters


class ServerFailure(Exception):
    """The server has died, hangs, or has answered with an error."""


class VllmClient:
    def __init__(self, url: str, key: str | None) -> None:
        self.http = httpx2.Client(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            # Each request gets a new connection, and never waits for a free one.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # a proxy must not get the prompts
        )
        # A ThreadPool has daemon threads. A ThreadPoolExecutor would hold up the exit until each request is answered.
        self.threads = ThreadPool(OPEN_REQUESTS)

    def close(self) -> None:
        self.threads.terminate()
        self.http.close()

    def request(self, path: str, body: Json | None = None, seconds: float | None = ANSWER_SECONDS) -> httpx2.Response:
        """POSTs the body, or GETs if the body is None. `seconds` is the timeout, and None means no limit."""
        try:
            answer = self.http.request("GET" if body is None else "POST", path, json=body, timeout=seconds)
        except httpx2.TransportError as error:
            raise ServerFailure(f"{path} got no answer ({first_line(error)})") from error
        if not answer.is_success:
            raise ServerFailure(f"{path} got the status {answer.status_code}: {answer.text[:SHOWN_REFUSAL]}")
        return answer

    def base_model(self) -> Json:
        """Returns the server's description of its base model, as opposed to its adapters."""
        return next(model for model in self.request("/v1/models").json()["data"] if not model.get("parent"))

    def load_adapter(self, folder: Path) -> None:
        """Has the server load the adapter in the folder, under the folder's name."""
        self.request("/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})

    def unload_adapter(self, folder: Path) -> None:
        self.request("/v1/unload_lora_adapter", {"lora_name": folder.name}, seconds=CLOSING_SECONDS)

    def generated_tokens(self) -> float:
        """Returns the server's count of generated tokens, or 0 if the server reports no count."""
        try:
            metrics = self.request("/metrics", seconds=PROGRESS_POLL_SECONDS).text
        except ServerFailure:
            return 0.0
        return sum(map(float, re.findall(r"^vllm:generation_tokens_total\S* (\S+)$", metrics, re.MULTILINE)))


class Completions:
    """Requests that the server works on, each known by a ticket."""

    def __init__(self, client: VllmClient) -> None:
        self.client = client
        self.pending: dict[Any, AsyncResult] = {}
        self.generated = 0.0  # tokens, by the server's count
        self.progress_at: float | None = None  # when the count last rose or the wait began. None outside a wait
        self.counted_at = 0.0  # when the server was last asked for its count

    def submit(self, ticket: Any, body: Json) -> None:
        """Sends a request in the background, without a timeout: `check_progress` notices a server that hangs."""
        self.pending[ticket] = self.client.threads.apply_async(self.client.request, ("/v1/completions", body, None))

    def finished(self, is_stopping: Callable[[], bool]) -> dict[Any, Json]:
        """Waits a moment, and returns the answers that have come.

        `is_stopping` says whether the run has been asked to stop, in which case a stalled server gets less time.
        """
        if self.pending:
            oldest = next(iter(self.pending.values()))
            oldest.wait(MOMENT_SECONDS)
        answers = {ticket: request.get().json() for ticket, request in self.pending.items() if request.ready()}
        self.pending = {ticket: request for ticket, request in self.pending.items() if ticket not in answers}
        if answers or not self.pending:
            self.progress_at = None
        else:
            self.check_progress(STALL_SECONDS_WHEN_STOPPING if is_stopping() else STALL_SECONDS)
        return answers

    def check_progress(self, patience: float) -> None:
        """Raises ServerFailure if the server has made no token for `patience` seconds.

        Only the time without progress is limited, since a long response may take any time.
        """
        now = time.monotonic()
        if self.progress_at is None:
            self.progress_at = self.counted_at = now
        if now - self.counted_at < PROGRESS_POLL_SECONDS:
            return
        self.counted_at = now
        count = self.client.generated_tokens()
        if count > self.generated:
            self.generated = count
            self.progress_at = now
        if now - self.progress_at > patience:
            raise ServerFailure(f"it has made no token for {patience:.0f} seconds")
