"""The built-in engine: drawing responses from a policy, as many at a time as memory allows.

An episode's draws are the uniform random numbers from which its tokens are sampled, one a token. A rollout is an
episode under way. A role is a network with some of its adapters active, and perhaps a value head. A network's probe
is a few short examples for checks.
"""

import concurrent.futures
import functools
import math
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from src.devices import free_memory, is_gpu
from src.flags import COUNT, NON_NEGATIVE, bounded, flag
from src.model.checks import mean_gap, passes_check
from src.model.memory import MemoryPlan
from src.model.network import ForwardPath, Network
from src.model.roles import Role
from src.rollout.decoders import CacheSize, Decoder, GroupDecoder, LibraryDecoder, distinct_neighbours
from src.rollout.decoding_weights import unsharded, weights_for_decoding
from src.rollout.drawing import draw_tokens
from src.rollout.graphs import GraphRunner
from src.rollout.scheduling import Scheduler
from src.rollout.strips import AttentionKernel
from src.rollout.trajectories import Response, Rollout, wait_for_replies
from src.sequences import Example, Tokens

CACHE_SHARE = 0.8  # of free memory; the rest is for the prefill
LOGIT_BYTES = 32  # for each entry of the vocabulary, in the fp32 tensors that drawing a token makes
LIKELY_LENGTH = 1024  # tokens. Longer responses are rare, and go on in a further round
PROMPT_SURPLUS = 2  # a margin on the room for prompts, since a prompt stays cached until its last response has ended
CHECKED_TOKENS = 12  # of each response in the check at the start


@dataclass(frozen=True)
class SamplingOptions:
    """sampling"""

    max_new_tokens: int = flag(256, "tokens after a prompt, at most, over all of an episode's turns", type=COUNT)
    temperature: float = flag(0.7, "for sampling and scoring alike. With --eval-only, 0 is greedy", type=NON_NEGATIVE)
    top_p: float = flag(1.0, "probability mass that is sampled", type=bounded(float, 0, 1, ends="(]"))

    @property
    def scoring_temperature(self) -> float:
        """The temperature for log-probabilities. It is 1 in greedy decoding, and else that of sampling."""
        return self.temperature or 1.0


def likely_length(options: SamplingOptions) -> int:
    """Returns the response length that memory is planned for. A pass that runs out of memory is tried again."""
    return min(options.max_new_tokens, LIKELY_LENGTH)


def token_bytes(network: Network) -> int:
    """Returns the size of one token's keys and values, over all layers."""
    if network.path != ForwardPath.PACKED:
        # Only a packed pass records the layers' shapes, so a key and a value are each taken to be `hidden_size` wide.
        return 2 * len(network.layers) * network.config.hidden_size * network.dtype.itemsize
    # A layer's `key` and `value` are each (heads, size).
    numbers = sum(math.prod(layer.key) + math.prod(layer.value) for layer in network.attention_layers)
    return numbers * network.dtype.itemsize


def recurrent_bytes(network: Network) -> int:
    """Returns the size of one sequence's linear-attention states."""
    return sum(layer.key.size * math.prod(layer.value) for layer in network.delta_layers) * torch.float32.itemsize


def plan_cache(network: Network, prompts: list[Tokens], new_tokens: int, most_responses: int) -> CacheSize:
    """Decides how many prompts and responses the cache holds at a time, from the free memory.

    `prompts` has one entry for each response. On the packed path, equal neighbours are cached only once.
    """
    distinct = len(distinct_neighbours(prompts)[0]) if network.path == ForwardPath.PACKED else len(prompts)
    prompt_bytes = max(map(len, prompts)) * token_bytes(network) + recurrent_bytes(network)
    response_bytes = new_tokens * token_bytes(network) + recurrent_bytes(network)
    response_bytes += LOGIT_BYTES * network.config.vocab_size
    room = CACHE_SHARE * free_memory(network.device)
    all_fit = distinct * prompt_bytes + len(prompts) * response_bytes <= room
    if all_fit and len(prompts) <= most_responses:
        return CacheSize(distinct, len(prompts), new_tokens)

    # The responses take turns in the cache. Each cached response also needs its share of a cached prompt.
    prompts_per_response = min(PROMPT_SURPLUS * distinct / len(prompts), 1)
    fitting = int(room / (response_bytes + prompts_per_response * prompt_bytes))
    responses = max(min(fitting, most_responses, len(prompts)), 1)
    cached_prompts = min(math.ceil(prompts_per_response * responses), distinct)
    return CacheSize(cached_prompts, responses, new_tokens)


def probe_episodes(network: Network) -> tuple[list[Tokens], list[Tensor]]:
    """Returns the probe's prompts, each repeated once per answer, and fixed draws for each entry."""
    prompts = [prompt for prompt, answers in network.probe for _ in answers]
    return prompts, list(torch.rand(len(prompts), CHECKED_TOKENS, generator=torch.Generator().manual_seed(0)))


class Sampler:
    is_the_policy = True  # its log-probabilities are the policy's own, but for rounding

    def __init__(self, policy: Role, memory: MemoryPlan, options: SamplingOptions, stop_ids: Collection[int]) -> None:
        self.memory = memory
        self.options = options
        self.stop_ids = set(stop_ids)
        self.most_responses = sys.maxsize  # that are decoded at a time; lowered when memory runs out
        self.kernel = AttentionKernel.MASKED
        self.graph = GraphRunner(enabled=False)
        network = policy.activate()
        with network.checking(), torch.no_grad():
            if is_gpu(network.device) and network.path == ForwardPath.PACKED:
                self.choose_kernels(policy)
            else:
                # Two tokens are decoded, so that a model that can't decode is refused now. These lines are `play`
                # without `weights_for_decoding`, which copies weights only for speed.
                with unsharded(network), network.autocast():
                    network.cast_loras()
                    self.decode_in_rounds(policy, [Rollout(network.probe[0].prompt, draws=torch.zeros(2))])

    def choose_kernels(self, policy: Role) -> None:
        """Picks the fastest attention kernel that passes `check`, and turns on CUDA graphs if they also pass."""
        network = policy.network
        check = functools.partial(self.check, policy)
        candidates = [AttentionKernel.MASKED]
        if network.kernels.flash:
            candidates.insert(0, AttentionKernel.FLASH)
        for kernel in candidates:
            self.kernel = kernel
            if passes_check(f"{kernel} in decoding", check):
                break
        else:
            self.kernel = AttentionKernel.EXPLICIT

        if network.cuda_kernels and network.is_on_one_device:
            self.graph.enabled = True
            if not passes_check("CUDA graphs", check):
                self.graph.enabled = False

    def check(self, policy: Role) -> None:
        """Samples from the probe's prompts, and raises if the log-probabilities differ from the training pass's."""
        network, temperature = policy.network, self.options.scoring_temperature
        prompts, draws = probe_episodes(network)
        responses = self.sample(policy, prompts, draws)
        examples = [Example(prompt, (response.ids,)) for prompt, response in zip(prompts, responses, strict=True)]
        expected = network.score_sampled(examples, temperature).log_probs.cpu()
        gap = mean_gap(torch.cat([response.log_probs for response in responses]), expected)
        # A temperature below 1 magnifies rounding errors, so the gap is scaled back.
        network.yardstick.check_gap(gap * min(temperature, 1))  # raises if rounding can't explain the gap

    def start_early(self, role: Role, rollouts: Sequence[Rollout]) -> None:
        """Does nothing: this engine shares its device with the training pass, so nothing would be gained."""

    def sync(self, policy: Role) -> None:
        """Does nothing: this engine samples from the policy's own weights."""

    def draw(self, role: Role, hidden: Tensor, logits: Tensor, uniform: Tensor) -> Tensor:
        """Samples a token for each row. Returns the tokens' ids, log-probabilities, entropies and values, [rows, 4].

        The four share a tensor, so that one transfer brings them to the host. fp32 holds an id exactly.
        """
        tokens, log_probs, entropy = draw_tokens(logits, uniform, self.options.temperature, self.options.top_p)
        values = role.apply_head(hidden).float() if role.head else torch.zeros_like(entropy)
        return torch.stack([tokens, log_probs, entropy, values], 1)

    def decoder(self, role: Role, prompts: list[Tokens], size: CacheSize) -> Decoder:
        draw = functools.partial(self.draw, role)
        if role.network.path != ForwardPath.PACKED:
            return LibraryDecoder(role.network, prompts, size.responses, draw)
        return GroupDecoder(role.network, self.memory, prompts, size, draw, self.graph, self.kernel)

    def decode_round(self, role: Role, rollouts: list[Rollout], limit: int) -> None:
        """Decodes each rollout until it ends, fills its room in the cache, or has `limit` tokens including its prompt.

        If memory runs out, the round stops, and later rounds decode half as many responses at a time.
        """
        contexts = [rollout.context for rollout in rollouts]
        draws = []
        for rollout, context in zip(rollouts, contexts, strict=True):
            # In a round, a rollout may add LIKELY_LENGTH tokens, or double its length if that adds more.
            room = min(limit - len(context), max(rollout.length, LIKELY_LENGTH))
            draws.append(rollout.unused_draws[:room])
        size = plan_cache(role.network, contexts, max(map(len, draws)), self.most_responses)
        try:
            Scheduler(self.decoder(role, contexts, size), rollouts, draws, self.stop_ids).run()
        except torch.OutOfMemoryError:
            if size.responses == 1:
                raise
            self.most_responses = size.responses // 2
        finally:
            self.graph.forget()

    def decode_in_rounds(self, role: Role, rollouts: Sequence[Rollout]) -> None:
        """Decodes in rounds until all rollouts are over. Each round starts a new cache, with the contexts as prompts.

        Past `rope_switch` tokens, longrope changes the frequencies of all tokens in a pass, which makes the cached keys
        wrong. So all rollouts are first decoded up to that length, and only then beyond it.
        """
        short_limit = role.network.rope_switch + 1  # a context of `rope_switch` tokens still predicts one more
        for limit in (short_limit, sys.maxsize):
            while True:
                wait_for_replies(rollouts, until=concurrent.futures.ALL_COMPLETED)
                for rollout in rollouts:
                    rollout.take_reply()
                going_on = [rollout for rollout in rollouts if rollout.wants_tokens and len(rollout.context) < limit]
                if not going_on:
                    break
                self.decode_round(role, going_on, limit)

    @torch.no_grad()
    def play(self, role: Role, rollouts: Sequence[Rollout]) -> None:
        """Samples until all rollouts are over. Equal prompts that are neighbours share their cache."""
        network = role.activate()
        self.most_responses = sys.maxsize
        with unsharded(network), weights_for_decoding(network), network.autocast():
            network.cast_loras()
            self.decode_in_rounds(role, rollouts)

    def sample(self, role: Role, prompts: list[Tokens], draws: list[Tensor]) -> list[Response]:
        """Samples one turn after each prompt."""
        rollouts = [Rollout(prompt, uniform) for prompt, uniform in zip(prompts, draws, strict=True)]
        self.play(role, rollouts)
        return [rollout.trajectory.sampled for rollout in rollouts]
