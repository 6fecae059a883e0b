"""The engine that samples through a vLLM server. The main process sends the requests of all processes.

A rollout is an episode under way. A rollout's draws are uniform random numbers, one for each token after the prompt.
A role is a network with some of its adapters active. A network's probe is a few short examples for checks. `on_main`
runs a function in the main process while the others wait. `from_main` also gives every process the function's result.
"""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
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
from src.model.roles import Role
from src.model.sources import Source, context_length
from src.options import Options
from src.rollout.sampling import SamplingOptions, probe_episodes
from src.rollout.tools import Toolbox
from src.rollout.trajectories import Response, Rollout, wait_for_replies
from src.rollout.vllm_client import Completions, Json, ServerFailure, VllmClient
from src.rollout.vllm_process import ServerProcess, model_flags, server_placement
from src.rollout.vllm_server import VllmServer
from src.sequences import Example, T, Tokens

VLLM_LOG = "vllm.log"
SEEDS = 2**24  # as many as an fp32 draw tells apart
TRIAL_NATS_A_TOKEN = 0.5  # by which the trial adapter moves the model, at least
TRIAL_SCALES = [1e-3 * 2**doublings for doublings in range(12)]  # of the noise in the trial adapter's lora_B
MISSED_SHARE = 0.1  # the server may be off by this share of the trial adapter's effect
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
    if options[VllmOptions].overlap and Toolbox.of(options):
        raise UserError("--overlap is for episodes of one turn. Leave it out with --tools or --environment.")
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
    """Starts or reaches the server. Only the main process gets the server back. The `stack` closes the server.

    `folder` takes the server's log and the adapters' temporary files. If `folder` is None, a temporary folder does.
    """
    location = options[VllmOptions].vllm
    assert location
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


class Ticket(NamedTuple):
    """Identifies a request by the process that made it, and by the index of the group's first rollout."""

    process: int
    first_rollout: int


@dataclass
class Batch:
    """The unanswered requests of all processes."""

    requests: dict[Ticket, Request]
    sampling: SamplingOptions
    completions: Completions
    server_start: int  # the server's count of starts when the requests were sent. A restart loses the requests
    adapter: Path | None = None
    has_restarted: bool = False  # a batch that fails twice would fail for ever


def requests_for(rollouts: Mapping[int, Rollout], *, in_groups: bool = True) -> dict[Ticket, Request]:
    """Makes one request for each group of `rollouts`, which are given by index.

    With `in_groups`, neighbouring rollouts form a group if they have the same prompt and no tokens yet. Any other
    rollout is a group of one, so that a later turn doesn't depend on which replies happened to come together.
    A request's seed is the next draw of the group's first rollout.
    """
    groups: list[list[int]] = []
    for index, rollout in rollouts.items():
        previous = rollouts.get(index - 1) if in_groups else None
        if previous and previous.length == rollout.length == 0 and np.array_equal(previous.context, rollout.context):
            groups[-1].append(index)
        else:
            groups.append([index])

    requests = {}
    for group in groups:
        first = rollouts[group[0]]
        draws = first.unused_draws
        request = Request(tuple(first.context.tolist()), len(group), max_tokens=len(draws), seed=int(draws[0] * SEEDS))
        requests[Ticket(process_rank(), group[0])] = request
    return requests


def responses_from(answer: Json) -> list[Response]:
    """Converts the server's choices. The server gives no entropy, so -log p stands in as an unbiased estimate."""
    responses = []
    for choice in sorted(answer["choices"], key=lambda choice: choice["index"]):
        ids = np.array(choice["token_ids"], np.int32)
        log_probs = torch.tensor(choice["logprobs"]["token_logprobs"], dtype=torch.float32)
        responses.append(Response(ids, log_probs, entropy=-log_probs, values=torch.zeros_like(log_probs)))
    return responses


class VllmEngine:
    is_the_policy = False  # the server's log-probabilities are only close to the policy's, and there are no values

    def __init__(
        self,
        server: VllmServer | None,
        policy: Role,
        options: SamplingOptions,
        stop_ids: Collection[int],
        is_stopping: Callable[[], bool],
    ) -> None:
        """Only the main process has the `server`. `is_stopping` says whether a signal has asked the run to stop."""
        self.server = server
        self.options = options
        self.stop_ids = set(stop_ids)
        self.is_stopping = is_stopping
        self.served: dict[tuple[str, ...], Path] = {}  # for a role's adapters, the copy that the server has
        self.early: Batch | None = None  # sent by `start_early`, and not yet taken over by `play`
        self.batch: Batch | None = None  # the batch that `play` is working on
        on_main(functools.partial(self.check, policy))

    @property
    def own_server(self) -> VllmServer:
        assert self.server
        return self.server

    def adapter_of(self, role: Role) -> Path | None:
        """Returns the folder of the role's adapter, or None for the bare base.

        If the server lacks the adapter, the adapter is loaded first.
        """
        if role.adapters and role.adapters not in self.served:
            adapter = joined_adapter(role.network.adapters, role.adapters, self.own_server.base_name)
            self.served[role.adapters] = self.own_server.load(adapter)
        return self.served.get(role.adapters)

    def sync(self, policy: Role) -> None:
        """Unloads the outdated adapters. The server gets the new weights with the next request."""
        if self.server:
            self.served = {}
            for folder in list(self.server.loaded):
                is_used_by_early_batch = self.early and folder == self.early.adapter
                if not is_used_by_early_batch:
                    self.server.unload(folder)

    def body_of(self, request: Request, adapter: Path | None, sampling: SamplingOptions) -> Json:
        return {
            "model": adapter.name if adapter else self.own_server.base_name,
            "prompt": request.prompt,
            "n": request.responses,
            "max_tokens": request.max_tokens,
            "seed": request.seed,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "stop_token_ids": sorted(self.stop_ids),
            "logprobs": 0,  # the sampled token's log-probability, and 0 alternatives
            "return_token_ids": True,
            # So that the server's own defaults change nothing.
            "ignore_eos": True,
            "top_k": 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
        }

    def new_batch(self, requests: dict[Ticket, Request]) -> Batch:
        return Batch(requests, self.options, Completions(self.own_server.client), self.own_server.starts)

    def submit(self, role: Role, batch: Batch) -> None:
        """Sends those of the batch's requests that the server doesn't have."""
        server_has_restarted = batch.server_start != self.own_server.starts
        if server_has_restarted:
            batch.server_start = self.own_server.starts
            batch.has_restarted = True
            batch.completions = Completions(self.own_server.client)
        for ticket, request in batch.requests.items():
            if ticket not in batch.completions.pending:
                batch.adapter = self.adapter_of(role)
                batch.completions.submit(ticket, self.body_of(request, batch.adapter, batch.sampling))

    def advance(self, role: Role, batch: Batch) -> dict[Ticket, list[Response]]:
        """Sends the batch's unsent requests, waits a moment, and returns the responses that have come."""
        self.submit(role, batch)
        answers = batch.completions.finished(self.is_stopping)
        for ticket in answers:
            del batch.requests[ticket]
        return {ticket: responses_from(answer) for ticket, answer in answers.items()}

    def exchange(self, role: Role, requests: dict[Ticket, Request]) -> dict[Ticket, list[Response]]:
        """Adds the requests to the current batch, and returns the responses that have come. Main process only.

        The first call of a `play` has no batch yet. That call takes over the early batch if the requests are the same,
        and otherwise starts a new batch.
        """
        if self.batch:
            self.batch.requests |= requests
        elif self.early and self.early.requests == requests:
            self.batch, self.early = self.early, None
        else:
            self.batch = self.new_batch(requests)
        batch = self.batch
        return self.surviving(batch, lambda: self.advance(role, batch))

    def surviving(self, batch: Batch, work: Callable[[], T]) -> T:
        """Runs `work`. A failed server may be restarted once for each batch, unless the run is stopping."""
        return self.own_server.surviving(work, may_restart=lambda: not batch.has_restarted and not self.is_stopping())

    def play(self, role: Role, rollouts: Sequence[Rollout]) -> None:
        """Samples until the rollouts of all processes are over. Every process must call `play`."""
        self.batch = None
        asked: set[int] = set()  # the rollouts that the server works on
        while not all(gather([rollout.is_over for rollout in rollouts])):
            if not asked and not any(rollout.wants_tokens for rollout in rollouts):
                wait_for_replies(rollouts)
            for rollout in rollouts:
                rollout.take_reply()
            wanting = {index: each for index, each in enumerate(rollouts) if each.wants_tokens and index not in asked}
            asked.update(wanting)
            own_requests = requests_for(wanting, in_groups=self.options.temperature > 0)  # vLLM refuses a greedy group
            requests = dict(gather(list(own_requests.items())))

            for ticket, responses in from_main(functools.partial(self.exchange, role, requests)).items():
                if ticket.process == process_rank():
                    for index, response in enumerate(responses, ticket.first_rollout):
                        rollouts[index].add(response, self.stop_ids)
                        asked.remove(index)

    def start_early(self, role: Role, rollouts: Sequence[Rollout]) -> None:
        """Sends a later batch's requests now. A `play` that makes the same requests takes the batch over."""
        own_requests = requests_for(dict(enumerate(rollouts)))
        requests = dict(gather(list(own_requests.items())))

        def submit() -> None:
            batch = self.early = self.new_batch(requests)
            self.surviving(batch, lambda: self.submit(role, batch))

        on_main(submit)

    def trial_responses(self, policy: Role, prompts: list[Tokens], draws: list[Tensor]) -> list[Response]:
        """Samples one response to each prompt. Leaves out top-p, since `check` scores with the whole distribution."""
        rollouts = dict(enumerate(map(Rollout, prompts, draws)))
        batch = self.new_batch(requests_for(rollouts))
        batch.sampling = SamplingOptions(temperature=self.options.scoring_temperature, top_p=1.0)
        answered: dict[Ticket, list[Response]] = {}
        while batch.requests:
            answered |= self.advance(policy, batch)
        return [response for ticket in sorted(answered) for response in answered[ticket]]

    @torch.no_grad()
    def check(self, policy: Role) -> None:
        """Checks that the server applies a trial adapter as we do.

        The usual fault is a server that samples from other weights than ours, and reports no error.
        """
        network, temperature = policy.activate(), self.options.scoring_temperature
        prompts, draws = probe_episodes(network)
        with trial_weights(policy):
            try:
                responses = self.trial_responses(policy, prompts, draws)
            except ServerFailure as error:
                raise UserError(
                    f"--vllm: the server can't take this adapter: {self.own_server.described(error)} "
                    "One that you start needs --enable-lora, a --max-lora-rank of at least the adapter's, "
                    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and sight of --output."
                ) from error
            examples = [Example(prompt, (response.ids,)) for prompt, response in zip(prompts, responses, strict=True)]
            expected = network.score_sampled(examples, temperature).log_probs.cpu()
        self.sync(policy)  # unloads the trial adapter

        without_trial = network.score_sampled(examples, temperature).log_probs.cpu()
        effect = mean_gap(expected, without_trial)
        gap = mean_gap(expected, torch.cat([response.log_probs for response in responses]))
        # `yardstick.noise` is how far rounding alone moves the results. A temperature below 1 magnifies the noise.
        rounding = NOISE_FACTOR * network.yardstick.noise / min(temperature, 1)
        is_close = gap <= MISSED_SHARE * effect + rounding  # false for NaN
        if not is_close:
            raise UserError(
                f"--vllm: a trial adapter moves this model by {effect:.2f} nats a token, and the server is off by "
                f"{gap:.2f}. It has another base, skips some of --lora-targets, or lacks --logprobs-mode "
                "processed_logprobs."
            )
        say(f"vLLM applies a trial adapter: it is off by {gap:.3f} of {effect:.2f} nats a token.")


@contextlib.contextmanager
def trial_weights(policy: Role) -> Iterator[None]:
    """Adds noise to the policy's LoRA inside the block, enough to tell the policy from the base."""
    network = policy.network
    named = network.model.named_parameters()
    # The policy's last adapter is the one that trains.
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
