"""Speaking to a vLLM server over HTTP: its adapters, and completions in token ids."""

import re
import time
from collections.abc import Callable, Sequence
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any

import httpx2

from src.errors import first_line

Json = dict[str, Any]

OPEN_REQUESTS = 256
ANSWER_SECONDS = 120  # for anything but a completion
CLOSING_SECONDS = 5.0  # for unloading, which may come after the server has hung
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
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # a proxy must not get the prompts
        )
        self.threads = ThreadPool(OPEN_REQUESTS)  # which, unlike an executor's, let the process end while they wait

    def close(self) -> None:
        self.threads.terminate()
        self.http.close()

    def request(self, path: str, body: Json | None = None, seconds: float | None = ANSWER_SECONDS) -> httpx2.Response:
        try:
            answer = self.http.request("GET" if body is None else "POST", path, json=body, timeout=seconds)
        except httpx2.TransportError as error:
            raise ServerFailure(f"{path} got no answer ({first_line(error)})") from error
        if not answer.is_success:
            raise ServerFailure(f"{path} got the status {answer.status_code}: {answer.text[:SHOWN_REFUSAL]}")
        return answer

    def base_model(self) -> Json:
        return next(model for model in self.request("/v1/models").json()["data"] if not model.get("parent"))

    def load_adapter(self, folder: Path) -> None:
        """Has the server load the adapter in the folder, under the folder's name."""
        self.request("/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})

    def unload_adapter(self, folder: Path) -> None:
        self.request("/v1/unload_lora_adapter", {"lora_name": folder.name}, CLOSING_SECONDS)

    def submit(self, bodies: Sequence[Json]) -> list[AsyncResult]:
        return [self.threads.apply_async(self.request, ("/v1/completions", body, None)) for body in bodies]

    def generated_tokens(self) -> float:
        """Returns the server's count of generated tokens, or 0 if it doesn't tell."""
        try:
            metrics = self.request("/metrics", seconds=PROGRESS_POLL_SECONDS).text
        except ServerFailure:
            return 0.0
        return sum(map(float, re.findall(r"^vllm:generation_tokens_total\S* (\S+)$", metrics, re.MULTILINE)))

    def answers(self, submitted: Sequence[AsyncResult], is_stopping: Callable[[], bool]) -> list[Json]:
        """Waits for the requests' answers.

        Long responses take any time, so only the time without progress is limited.
        """
        answers = []
        generated = 0.0
        for request in submitted:
            progress_at = time.monotonic()
            request.wait(PROGRESS_POLL_SECONDS)
            while not request.ready():
                count = self.generated_tokens()
                if count > generated:
                    generated = count
                    progress_at = time.monotonic()
                patience = STALL_SECONDS_WHEN_STOPPING if is_stopping() else STALL_SECONDS
                if time.monotonic() - progress_at > patience:
                    raise ServerFailure(f"it has made no token for {patience:.0f} seconds")
                request.wait(PROGRESS_POLL_SECONDS)
            answers.append(request.get().json())
        return answers
