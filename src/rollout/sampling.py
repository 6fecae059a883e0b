"""Drawing responses from a policy."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from src.devices import free_memory
from src.flags import COUNT, POSITIVE, bounded, flag
from src.libraries import forward_name, replaced
from src.model.adapters import is_plain_lora
from src.model.kernels import passes_check
from src.model.loading import devices_of
from src.model.memory import MemoryPlan
from src.model.network import Network, Role
from src.model.sources import context_length
from src.rollout.decoders import Decoder, GroupDecoder, LibraryDecoder
from src.rollout.trajectories import Response
from src.sequences import NO_ANSWER, Example, Tokens

CACHE_SHARE = 0.5  # of free memory; the rest is for the prefill, and for rebuilding the cache
LOGIT_BYTES = 32  # for each entry of the vocabulary, in the fp32 tensors that drawing a token makes
LIKELY_LENGTH = 1024  # tokens


@dataclass(frozen=True)
class SamplingOptions:
    """sampling"""

    max_new_tokens: int = flag(256, "longest response", type=COUNT)
    temperature: float = flag(0.7, "for sampling and scoring alike", type=POSITIVE)
    top_p: float = flag(1.0, "probability mass that is sampled", type=bounded(float, 0, 1, ends="(]"))


class Factor(NamedTuple):
    weight: Tensor


@contextlib.contextmanager
def unsharded(network: Network) -> Iterator[None]:
    """Processes decode for different numbers of steps, so each holds the layers whole for that time."""
    layers: list[Any] = network.layers if network.sharded else []
    for layer in layers:
        layer.set_reshard_after_forward(False)
        layer.unshard()
    yield
    for layer in layers:
        layer.set_reshard_after_forward(True)
        layer.reshard()


def packs_weights(network: Network) -> bool:
    """A CPU's bf16 product rearranges the weight in every call, which is half the time for a few rows."""
    is_bf16_cpu = (
        network.device.type == "cpu" and network.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    )
    return is_bf16_cpu and torch.backends.mkldnn.is_available() and not network.sharded


def packed_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.to(weight.dtype), weight, bias, "none", [], "")


@contextlib.contextmanager
def prepared_for_decoding(network: Network) -> Iterator[None]:
    """Do once what each decoding step would repeat: cast the LoRAs and, where memory allows, dequantize and merge.

    Only fp32 weights are merged. Half precision would round a young adapter away, and sample from another policy.
    """
    modules = list(network.model.modules())
    linear_bytes = (
        sum(m.in_features * m.out_features for m in modules if isinstance(m, nn.Linear)) * network.dtype.itemsize
    )
    has_room = linear_bytes < free_memory(network.device) / 4
    dense: dict[Any, Tensor] = {}
    active, restore = network.adapters.active, contextlib.ExitStack()
    try:
        for module in modules:
            if has_room and isinstance(module, nn.Linear) and hasattr(module.weight, "quant_state"):
                import bitsandbytes

                weight = bitsandbytes.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
                dense[module] = weight.to(network.dtype)
        for layer in filter(is_plain_lora, network.adapters.layers):
            base = layer.base_layer
            factors = [(lora_a.weight, scale * lora_b.weight) for lora_a, lora_b, scale in layer.active_factors]
            if has_room and network.dtype == torch.float32 and isinstance(base, nn.Linear):
                dense[base] = sum((lora_b @ lora_a for lora_a, lora_b in factors), dense.get(base, base.weight))
                factors = []
            layer.active_factors = [(*(Factor(part.to(network.dtype)) for part in pair), 1) for pair in factors]
        if has_room and packs_weights(network):
            plain = (m for name, m in network.model.named_modules() if type(m) is nn.Linear and ".lora_" not in name)
            dense = {module: module.weight for module in plain} | dense
        for module, weight in dense.items():
            bias = None if module.bias is None else module.bias.to(network.dtype)
            forward = functools.partial(F.linear, weight=weight, bias=bias)
            if packs_weights(network):
                packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(network.dtype), 32)
                forward, dense[module] = functools.partial(packed_linear, packed, bias), packed
            restore.enter_context(replaced(vars(module), **{forward_name(module): forward}))
        with network.autocast():
            yield
    finally:
        restore.close()
        network.adapters.active = None
        network.adapters.use(active or ())


class SampledToken(NamedTuple):
    id: float  # it comes to the host with the others, as a float
    log_prob: float
    entropy: float
    value: float


def response_of(tokens: list[SampledToken]) -> Response:
    ids, log_probs, entropy, values = torch.tensor(tokens).unbind(1)
    return Response(ids.int().numpy(), log_probs, entropy, values)


def draw_tokens(logits: Tensor, uniform: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor, Tensor]:
    """A token for each row, its log-probability over the whole vocabulary, and the row's entropy."""
    log_probs = F.log_softmax(logits.float() / temperature, -1)
    probs = log_probs.exp()
    entropy = -torch.linalg.vecdot(probs, log_probs)
    order = None
    if top_p < 1:
        probs, order = probs.sort(-1, descending=True)
        probs = probs * (probs.cumsum(-1) - probs < top_p)
    cumulative = probs.cumsum(-1)
    tokens = torch.searchsorted(cumulative, (1 - uniform[:, None]) * cumulative[:, -1:]).clamp(max=probs.shape[1] - 1)
    tokens = tokens if order is None else order.gather(1, tokens)
    return tokens[:, 0], log_probs.gather(1, tokens)[:, 0], entropy


class Sampler:
    """The built-in engine."""

    def __init__(self, policy: Role, memory: MemoryPlan, options: SamplingOptions, stop_ids: Collection[int]) -> None:
        self.memory, self.options, self.stop_ids = memory, options, set(stop_ids)
        network = policy.activate()
        prompts = [network.random_example(length, 1).prompt for length in (2, 2, 3)]

        def graph_agrees() -> bool:
            self.use_graph = True
            responses = self.sample(policy, prompts, [torch.full((4,), 0.5)] * 3)
            examples = [Example(prompt, (response.ids,)) for prompt, response in zip(prompts, responses, strict=True)]
            expected = network.score(examples, options.temperature).log_probs.cpu()
            gap = (torch.cat([response.log_probs for response in responses]) - expected).abs().mean()
            return bool(gap < (0.02 if network.dtype == torch.float32 else 0.2) / options.temperature)

        can_record = network.cuda_kernels and network.path == "packed" and not network.sharded
        # With a rope's switch, ended sequences would run on past it.
        can_record &= len(devices_of(network.model)) <= 1 and network.rope_switch == sys.maxsize
        with network.checking(), torch.no_grad():
            self.use_graph = can_record and passes_check("CUDA graphs", graph_agrees)
            if not self.use_graph:  # a model that can't decode is refused now. Its weights need no preparing for that
                with unsharded(network), network.autocast():
                    self.decode(policy, prompts, [torch.full((2,), 0.5)] * 3)

    def sync(self, policy: Role) -> None:
        """It samples from the policy's own weights, so there is nothing to copy."""

    def decoder(self, network: Network, prompts: list[Tokens], new_tokens: int) -> Decoder:
        if network.path != "packed":
            return LibraryDecoder(network, prompts)
        is_new = [not index or not np.array_equal(prompt, prompts[index - 1]) for index, prompt in enumerate(prompts)]
        distinct = list(itertools.compress(prompts, is_new))
        groups = self.memory.group(network, [Example(prompt, NO_ANSWER) for prompt in distinct])
        return GroupDecoder(network, distinct, np.cumsum(is_new) - 1, new_tokens, groups, self.use_graph)

    def decode(self, role: Role, prompts: list[Tokens], draws: list[Tensor]) -> list[Response]:
        """Sample until each response has a stop token or has used up its `draws`, one uniform number a token."""
        uniform = nn.utils.rnn.pad_sequence(draws).to(role.network.device)  # [tokens, episodes]
        decoder = self.decoder(role.network, prompts, len(uniform))
        episodes = list(range(len(prompts)))  # the episode of each of the decoder's sequences
        running = set(episodes)
        sampled: list[list[SampledToken]] = [[] for _ in prompts]
        for position in itertools.count():
            drawn = draw_tokens(decoder.logits(), uniform[position], self.options.temperature, self.options.top_p)
            tokens, log_probs, entropy = drawn
            values = role.apply_head(decoder.hidden) if role.head else torch.zeros_like(entropy)
            rows = torch.stack([tokens, log_probs, entropy, values], 1).tolist()  # the step's one wait for the device
            for episode, token in zip(episodes, map(SampledToken._make, rows), strict=True):
                if episode in running:
                    sampled[episode].append(token)
                    if token.id in self.stop_ids or position + 1 == len(draws[episode]):
                        running.remove(episode)
            if not running:
                break
            if len(running) < len(episodes) and decoder.worth_shrinking(len(running)):
                kept = [place for place, episode in enumerate(episodes) if episode in running]
                decoder.keep(kept)
                episodes = [episodes[place] for place in kept]
                tokens, uniform = tokens[kept], uniform[:, kept]
            decoder.step(tokens)
        return list(map(response_of, sampled))

    def decode_around_switch(self, role: Role, prompts: list[Tokens], draws: list[Tensor]) -> list[Response]:
        """First up to the rope's switch, where a model has one. What goes past it starts again, with a new cache."""
        context = context_length(role.network.config)
        responses = [Response.empty()] * len(prompts)
        for limit in (min(role.network.rope_switch + 1, context), context):
            unused_draws = {}
            for index, (prompt, response) in enumerate(zip(prompts, responses, strict=True)):
                room = max(limit - len(prompt), 0)
                unused = draws[index][len(response.ids) : room]
                has_ended = not self.stop_ids.isdisjoint(response.ids[-1:])
                if len(unused) and not has_ended:
                    unused_draws[index] = unused
            if not unused_draws:
                continue
            starts = [np.concatenate([prompts[index], responses[index].ids]) for index in unused_draws]
            for index, rest in zip(unused_draws, self.decode(role, starts, list(unused_draws.values())), strict=True):
                responses[index] = responses[index].followed_by(rest)
        return responses

    def fitting_sequences(self, network: Network, prompts: list[Tokens]) -> int:
        if not prompts:
            return 1
        group_size = len(prompts) / len({prompt.tobytes() for prompt in prompts})
        slots = max(map(len, prompts)) / group_size + likely_length(self.options)
        cache_bytes = network.cache_width * slots * network.dtype.itemsize
        sequence_bytes = cache_bytes + LOGIT_BYTES * network.config.vocab_size
        return max(int(CACHE_SHARE * free_memory(network.device) / sequence_bytes), 1)

    @torch.no_grad()
    def sample(self, role: Role, prompts: list[Tokens], draws: list[Tensor]) -> list[Response]:
        """Equal prompts that are neighbours share their cache. As many at a time as memory is likely to allow."""
        network = role.activate()
        responses: list[Response] = []
        with unsharded(network), prepared_for_decoding(network):
            size = self.fitting_sequences(network, prompts)
            while len(responses) < len(prompts):
                part = slice(len(responses), len(responses) + size)
                try:
                    responses += self.decode_around_switch(role, prompts[part], draws[part])
                except torch.OutOfMemoryError:
                    size = len(prompts[part]) // 2
                    if not size:
                        raise
        return responses


def likely_length(options: SamplingOptions) -> int:
    """What memory is planned for. Longer responses are rare, and a pass that runs out of memory is tried again."""
    return min(options.max_new_tokens, LIKELY_LENGTH)
