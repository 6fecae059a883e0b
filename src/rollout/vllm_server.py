"""A vLLM server that holds some of our adapters. Only one of our processes speaks to the server."""

import contextlib
import secrets
import time
from collections.abc import Callable
from pathlib import Path

from src.errors import UserError, say
from src.files import discard, writing
from src.model.adapter_files import Adapter
from src.rollout.vllm_client import ServerFailure, VllmClient
from src.rollout.vllm_process import ServerProcess
from src.sequences import T

START_SECONDS = 1800  # a large model's weights and kernels take minutes
START_POLL_SECONDS = 0.2


class VllmServer:
    """A server and the adapters that we have loaded. `process` is None if somebody else has started the server."""

    def __init__(self, client: VllmClient, process: ServerProcess | None, adapters_folder: Path) -> None:
        self.client = client
        self.process = process
        self.adapters_folder = adapters_folder
        self.loaded: list[Path] = []
        self.base_name = ""
        self.starts = 0

    def connect(self, longest: int) -> None:
        """Starts or reaches the server, reads the model's name, and checks that `longest` tokens fit."""
        try:
            self.start()
            model = self.client.base_model()
        except ServerFailure as error:
            advice = "" if self.process else " Check the URL, and VLLM_API_KEY if the server has a key."
            raise UserError(f"--vllm: {self.described(error)}{advice}") from error
        self.base_name = model["id"]
        if model["max_model_len"] < longest:
            raise UserError(
                f"--vllm: the server takes {model['max_model_len']} tokens, and an episode may have {longest}. "
                "Raise its --max-model-len, or lower --max-new-tokens."
            )

    def start(self) -> None:
        """Starts or restarts a server of our own, and loads our adapters again once the server answers."""
        if not self.process:
            return
        self.process.stop()
        self.process.start()
        self.starts += 1
        self.wait_until_ready(self.process)
        for folder in self.loaded:
            self.client.load_adapter(folder)

    def wait_until_ready(self, process: ServerProcess) -> None:
        """Polls until the server answers. Raises ServerFailure if the process ends or START_SECONDS pass first."""
        deadline = time.monotonic() + START_SECONDS
        while process.is_running and time.monotonic() < deadline:
            with contextlib.suppress(ServerFailure):
                self.client.base_model()
                return
            time.sleep(START_POLL_SECONDS)
        raise ServerFailure("the server did not start")

    def described(self, error: ServerFailure) -> str:
        """Returns the error as text, with the last errors from the log if the server is our own."""
        if not self.process:
            return f"{error}."
        return f"{error}. From {self.process.log}:\n{self.process.last_errors()}\n"

    def surviving(self, work: Callable[[], T], may_restart: Callable[[], bool]) -> T:
        """Returns the result of `work`. A server failure ends the run, except in one case.

        If the server is our own and `may_restart()` is true, the server is restarted and `work` gets one more try.
        """
        try:
            try:
                return work()
            except ServerFailure as error:
                if not self.process or not may_restart():
                    raise
                say(f"vLLM has failed: {error}. Starting it again.")
            self.start()
            return work()
        except ServerFailure as error:
            raise SystemExit(f"error: vLLM has failed: {self.described(error)} The same command resumes.") from error

    def load(self, adapter: Adapter) -> Path:
        """Saves an adapter, loads it on the server, and returns its folder.

        Every load uses a new name. Under a reused name, the server could use its cache from the old weights.
        """
        folder = self.adapters_folder / f"alignkit-{secrets.token_hex(8)}"
        with writing(folder):
            adapter.save(folder)
        self.client.load_adapter(folder)
        self.loaded.append(folder)
        return folder

    def unload(self, folder: Path) -> None:
        self.loaded.remove(folder)
        with contextlib.suppress(ServerFailure):  # if the server has failed, the next request will fail too
            self.client.unload_adapter(folder)
        discard(folder)

    def close(self) -> None:
        if self.process:
            self.process.stop()
        else:
            for folder in list(self.loaded):
                self.unload(folder)
        self.client.close()
