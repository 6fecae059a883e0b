"""The engine that samples through a vLLM server. The first process speaks to it for all."""

import contextlib
import functools
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from src.devices import from_main, gather, is_gpu, on_main, process_rank
from src.errors import UserError, say
from src.files import PARTIAL
from src.flags import flag
from src.model.checks import NOISE_FACTOR, mean_gap, random_states
from src.model.joining import joined_adapter
from src.model.network import Role
from src.model.sources import Source, context_length
from src.options import Options
from src.rollout.sampling import SamplingOptions, probe_episodes
from src.rollout.trajectories import Response
from src.rollout.vllm_client import Json, ServerFailure, VllmClient
from src.rollout.vllm_process import ServerProcess, model_flags, server_placement
from src.rollout.vllm_server import VllmServer
from src.sequences import Example, T, Tokens

VLLM_LOG = "vllm.log"
SEEDS = 2**24  # as many as an fp32 draw tells apart
TRIAL_NATS_A_TOKEN = 0.5  # by which the trial adapter moves the model, at least
TRIAL_SCALES = [1e-3 * 2**doublings for doublings in range(12)]  # of the noise in its B's
MISSED_SHARE = 0.1  # of the trial adapter's effect, that the server may be off by
TRIAL_TOKENS = 64  # of a trial episode, with its prompt


@dataclass(frozen=True)
class VllmOptions:
    """vLLM"""

    vllm: str | None = flag(
        None,
        "sample through vLLM: start this program, or use the server at this URL. Alone, the `vllm` on the PATH",
        free=True,
        nargs="?",
        const="vllm",
        metavar="PROGRAM_OR_URL",
    )
    overlap: bool = flag(False, "sample the next batch while this one trains, one step behind", free=True, needs="vllm")


def is_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def check_vllm_options(options: Options, base: Source, device: torch.device) -> None:
    location = options[VllmOptions].vllm
    if not location:
        return
    if options.model.full_finetune:
        raise UserError("--vllm gives the server a LoRA after each step, so it can't go with --full-finetune.")
    if options.model.quantize == "nf4" and not base.config.quantization_config:
        raise UserError("--vllm samples from the base as its files have it. Pass --quantize none, or leave --vllm out.")
    if options.model.dtype == "float32" and is_gpu(device):
        raise UserError("--vllm can't apply a LoRA in float32 on a GPU. Pass --dtype bfloat16, or leave --vllm out.")
    if not is_url(location):
        on_main(functools.partial(check_program, location))


def check_program(program: str) -> None:
    if not shutil.which(program):
        raise UserError(
            f"--vllm: there is no program {program}. Install vLLM in an environment of its own, and pass "
            "--vllm ENVIRONMENT/bin/vllm, or the http:// address of a running server."
        )


def connect_vllm(
    options: Options, base: Source, policy: Role, longest_prompt: int, folder: Path | None, stack: contextlib.ExitStack
) -> VllmServer | None:
    """Starts or reaches the server, and returns it in the first process only. It is closed with the `stack`."""
    location = options[VllmOptions].vllm
    assert location
    check_vllm_options(options, base, policy.network.device)  # the run may have taken float32 since the first check
    longest = max(longest_prompt + options[SamplingOptions].max_new_tokens, TRIAL_TOKENS)
    longest = min(longest, context_length(base.config))
    servers: list[VllmServer] = []

    def connect() -> None:
        adapters_folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder))).resolve()
        if is_url(location):
            client = VllmClient(location, os.environ.get("VLLM_API_KEY"))
            server = VllmServer(client, process=None, adapters_folder=adapters_folder)
        else:
            rank = joined_adapter(policy.network.adapters, policy.adapters, base.name).config.r
            placement = server_placement(policy.network)
            flags = model_flags(base, options.model.dtype, longest, rank) + placement.flags
            log = (folder or adapters_folder).resolve() / VLLM_LOG
            process = ServerProcess(location, base.name, flags, placement.variables, log)
            server = VllmServer(VllmClient(process.url, process.key), process, adapters_folder)
            say(f"Starting vLLM, which may take minutes. Its log is {log}.")
        stack.callback(server.close)
        server.connect(longest)
        servers.append(server)

    on_main(connect)
    return servers[0] if servers else None


class Request(NamedTuple):
    """A request for a group of responses to one prompt."""

    prompt: tuple[int, ...]
    responses: int
    max_tokens: int
    seed: int


class EarlyBatch(NamedTuple):
    """Requests that the server already works on."""

    requests: list[Request]
    adapter: Path | None
    submitted: list[AsyncResult]
    server_start: int


def response_from(choice: Json) -> Response:
    """Converts one of the server's choices. It has no entropy, of which -log p is an unbiased estimate."""
    log_probs = torch.tensor(choice["logprobs"]["token_logprobs"], dtype=torch.float32)
    return Response(np.array(choice["token_ids"], np.int32), log_probs, -log_probs, torch.zeros_like(log_probs))


class VllmEngine:
    is_the_policy = False

    def __init__(
        self,
        server: VllmServer | None,
        policy: Role,
        options: SamplingOptions,
        stop_ids: Collection[int],
        is_stopping: Callable[[], bool],
    ) -> None:
        """Only the first process has the `server`."""
        self.server = server
        self.options = options
        self.stop_ids = set(stop_ids)
        self.is_stopping = is_stopping
        self.context = context_length(policy.network.config)
        self.served: dict[tuple[str, ...], Path] = {}  # for a role's adapters, the copy that the server has
        self.early: EarlyBatch | None = None
        on_main(functools.partial(self.check, policy))

    @property
    def own_server(self) -> VllmServer:
        assert self.server
        return self.server

    def adapter_of(self, role: Role) -> Path | None:
        if role.adapters and role.adapters not in self.served:
            adapter = joined_adapter(role.network.adapters, role.adapters, self.own_server.base_name)
            self.served[role.adapters] = self.own_server.load(adapter)
        return self.served.get(role.adapters)

    def sync(self, policy: Role) -> None:
        """Unloads the outdated adapters. The server gets the new weights with the next request."""
        if self.server:
            self.served = {}
            for folder in list(self.server.loaded):
                if not self.early or folder != self.early.adapter:
                    self.server.unload(folder)

    def requests_for(self, prompts: list[Tokens], draws: list[Tensor]) -> list[Request]:
        """Makes one request of each run of equal prompts. Its seed is its first episode's first random number."""
        requests: list[Request] = []
        for prompt, own_draws in zip(prompts, draws, strict=True):
            max_tokens = min(len(own_draws), self.context - len(prompt))
            seed = int(own_draws[0] * SEEDS)
            request = Request(tuple(prompt.tolist()), responses=1, max_tokens=max_tokens, seed=seed)
            if requests and (requests[-1].prompt, requests[-1].max_tokens) == (request.prompt, max_tokens):
                requests[-1] = requests[-1]._replace(responses=requests[-1].responses + 1)
            else:
                requests.append(request)
        return requests

    def submit(self, requests: list[Request], adapter: Path | None, top_p: float) -> list[AsyncResult]:
        shared = {
            "model": adapter.name if adapter else self.own_server.base_name,
            "temperature": self.options.temperature,
            "top_p": top_p,
            "stop_token_ids": sorted(self.stop_ids),
            "logprobs": 0,
            "return_token_ids": True,
            # So that the server's own defaults change nothing.
            "ignore_eos": True,
            "top_k": 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
        }
        bodies = [
            shared | {"prompt": each.prompt, "n": each.responses, "max_tokens": each.max_tokens, "seed": each.seed}
            for each in requests
        ]
        return self.own_server.client.submit(bodies)

    def responses_to(self, submitted: list[AsyncResult]) -> list[Response]:
        responses: list[Response] = []
        for answer in self.own_server.client.answers(submitted, self.is_stopping):
            responses += map(response_from, sorted(answer["choices"], key=lambda choice: choice["index"]))
        return responses

    def complete(self, role: Role, requests: list[Request]) -> list[Response]:
        if self.early and self.early.requests == requests:
            early, self.early = self.early, None
            if early.server_start == self.own_server.starts:
                return self.responses_to(early.submitted)
        return self.responses_to(self.submit(requests, self.adapter_of(role), self.options.top_p))

    def surviving(self, work: Callable[[], T]) -> T:
        return self.own_server.surviving(work, is_stopping=self.is_stopping)

    def sample(self, role: Role, prompts: list[Tokens], draws: list[Tensor]) -> list[Response]:
        has_room = [len(prompt) < self.context for prompt in prompts]
        own = self.requests_for(list(itertools.compress(prompts, has_room)), list(itertools.compress(draws, has_room)))
        requests = gather(own)
        before = sum(gather([sum(has_room)])[: process_rank()])
        all_responses = from_main(lambda: self.surviving(lambda: self.complete(role, requests)))
        responses = iter(all_responses[before:])
        return [next(responses) if fits else Response.empty() for fits in has_room]

    def start_early(self, role: Role, prompts: list[Tokens], draws: list[Tensor]) -> None:
        requests = gather(self.requests_for(prompts, draws))

        def submit() -> None:
            adapter = self.adapter_of(role)
            submitted = self.submit(requests, adapter, self.options.top_p)
            self.early = EarlyBatch(requests, adapter, submitted, self.own_server.starts)

        on_main(lambda: self.surviving(submit))

    @torch.no_grad()
    def check(self, policy: Role) -> None:
        """Checks that the server applies a trial adapter as we do.

        Other weights than ours are the usual silent fault.
        """
        network, temperature = policy.activate(), self.options.temperature
        prompts, draws = probe_episodes(network)
        with trial_weights(policy):
            try:
                responses = self.responses_to(
                    self.submit(self.requests_for(prompts, draws), self.adapter_of(policy), top_p=1)
                )
            except ServerFailure as error:
                raise UserError(
                    f"--vllm: the server can't take this adapter: {self.own_server.described(error)} "
                    "One that you start needs --enable-lora, a --max-lora-rank of at least the adapter's, "
                    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and sight of --output."
                ) from error
            examples = [Example(prompt, (response.ids,)) for prompt, response in zip(prompts, responses, strict=True)]
            expected = network.score_sampled(examples, temperature).log_probs.cpu()
        self.sync(policy)

        effect = mean_gap(expected, network.score_sampled(examples, temperature).log_probs.cpu())
        gap = mean_gap(expected, torch.cat([response.log_probs for response in responses]))
        if not gap <= MISSED_SHARE * effect + NOISE_FACTOR * network.yardstick.noise / min(temperature, 1):
            raise UserError(
                f"--vllm: a trial adapter moves this model by {effect:.2f} nats a token, and the server is off by "
                f"{gap:.2f}. It has another base, skips some of --lora-targets, or lacks --logprobs-mode "
                "processed_logprobs."
            )
        say(f"vLLM applies a trial adapter: it is off by {gap:.3f} of {effect:.2f} nats a token.")


@contextlib.contextmanager
def trial_weights(policy: Role) -> Iterator[None]:
    """Adds noise to the policy's LoRA inside the block, enough to tell it from the base."""
    network = policy.network
    named = network.model.named_parameters()
    lora_bs = [weight for name, weight in named if "lora_B" in name and policy.adapters[-1] in name.split(".")]
    originals = [weight.clone() for weight in lora_bs]
    before = network.score(network.probe).log_probs
    try:
        for scale in TRIAL_SCALES:
            for seed, (weight, original) in enumerate(zip(lora_bs, originals, strict=True)):
                weight.copy_(original + scale * random_states(weight.shape, weight.dtype, weight.device, seed))
            if mean_gap(network.score(network.probe).log_probs, before) > TRIAL_NATS_A_TOKEN:
                break
        yield
    finally:
        for weight, original in zip(lora_bs, originals, strict=True):
            weight.copy_(original)
