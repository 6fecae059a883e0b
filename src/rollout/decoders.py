"""Decoding the next token, for episodes that start and end at different times.

A strip is the key-value cache of one prompt or of one response. `uniform` holds the random number that decides
each episode's next token. A graph is a CUDA graph, and needs the same batch size and tensors at every step.
"""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from src.devices import pad_left, to_device
from src.model.memory import MemoryPlan
from src.model.network import Network, head_inputs
from src.model.row import Row
from src.rollout.cached_passes import RECURRENT, Addition, DecodingStep, Extension, Prefill
from src.rollout.graphs import GraphRunner
from src.rollout.strips import Array, AttentionKernel, Readers, StripReader, Strips, whole_slots
from src.sequences import NO_ANSWER, Example, Tokens

Episodes = np.ndarray  # their numbers, in rising order
# From states, logits and uniform numbers to a row for each sequence: a token's id, log-probability, entropy and value.
Draw = Callable[[Tensor, Tensor, Tensor], Tensor]

# Only flash attention skips free strips. Without it, they are dropped once the share in use falls to this.
USED_SHARE = 0.7
SMALLEST_GRAPH = 32  # rows. A GPU is no faster on fewer
GRAPH_SHRINKING = 4  # recording takes several steps' time, so a graph is replaced only to shrink by this factor


class Decoder(Protocol):
    can_extend: bool  # if not, an episode leaves the decoder after each turn

    def start(self, waiting: Episodes, uniform: np.ndarray) -> np.ndarray:
        """Starts the first waiting episodes, as many as have room. Returns a row of `Draw` for each, or no rows."""

    def step(self, running: Episodes, lengths: np.ndarray, tokens: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Returns a row of `Draw` for each episode, given its count of generated tokens and its latest token."""

    def extend(self, episodes: Episodes, lengths: np.ndarray, tokens: list[Tokens]) -> None:
        """Caches `tokens` for each episode, without drawing any.

        An episode's `tokens` begin with its latest generated token, which `lengths` already counts.
        """

    def release(self, ended: Episodes) -> None: ...


class CacheSize(NamedTuple):
    prompts: int  # at a time
    responses: int  # at a time
    new_tokens: int  # of a response


class StepInputs(NamedTuple, Generic[Array]):
    tokens: Array
    uniform: Array
    of_prompts: Readers[Array]
    of_responses: Readers[Array]


class GroupDecoder:
    """For models whose sequences can be packed into one row.

    Consecutive episodes with the same prompt share that prompt's prefill and strip.
    """

    can_extend = True

    def __init__(
        self,
        network: Network,
        memory: MemoryPlan,
        prompts: list[Tokens],
        size: CacheSize,
        draw: Draw,
        graph: GraphRunner,
        kernel: AttentionKernel,
    ) -> None:
        """`prompts` has each episode's prompt. `memory` splits a prefill into passes that fit."""
        self.network = network
        self.memory = memory
        self.draw = draw
        self.graph = graph
        self.kernel = kernel
        self.distinct_prompts, self.prompt_of = distinct_neighbours(prompts)
        self.prompt_lengths = np.array([len(prompt) for prompt in self.distinct_prompts])
        self.unended_per_prompt = np.bincount(self.prompt_of)  # counts of episodes
        self.largest_group = int(self.unended_per_prompt.max())
        self.prefilled = 0  # how many of the distinct prompts
        self.waiting_count = len(prompts)  # of episodes
        self.graph_rows = size.responses

        self.prompt_strips = Strips(
            size.prompts, capacity=int(self.prompt_lengths.max()), holders=len(self.distinct_prompts)
        )
        # The idle rows of a graph's batch write to a spare strip.
        self.response_strips = Strips(
            size.responses, capacity=size.new_tokens, holders=len(prompts), has_spare=graph.enabled
        )
        self.last_states: dict[int, Tensor] = {}  # of each prefilled prompt

    def prefill(self) -> None:
        """Caches further prompts in all free strips, since a pass costs much the same for many prompts as for one."""
        first = self.prefilled
        self.prefilled = min(first + len(self.prompt_strips.free), len(self.distinct_prompts))
        self.prompt_strips.lend(np.arange(first, self.prefilled))
        # `row.predictors` has the place before each answer token. With one dummy token, that is each prompt's end.
        examples = [Example(prompt, NO_ANSWER) for prompt in self.distinct_prompts[first : self.prefilled]]
        for group in self.memory.group(self.network, examples):
            prompt_indices = first + np.array(group)
            row = Row([examples[index] for index in group], self.network.device, self.network.kernels)
            prefill = Prefill(row, self.prompt_strips, self.prompt_strips.strip_of[prompt_indices])
            hidden = self.network.run(row.ids, row.positions, row=prefill)[0, row.predictors]
            self.last_states |= zip(prompt_indices.tolist(), hidden, strict=True)

    def start(self, waiting: Episodes, uniform: np.ndarray) -> np.ndarray:
        episodes = waiting[: len(self.response_strips.free)]
        needs_prefill = len(episodes) > 0 and self.prompt_of[episodes[-1]] >= self.prefilled
        if needs_prefill:
            self.prefill()
        episodes = episodes[self.prompt_of[episodes] < self.prefilled]
        if not len(episodes):
            return np.zeros(0)
        self.response_strips.lend(episodes)
        self.waiting_count -= len(episodes)
        self.copy_recurrent_states(episodes)

        hidden = torch.stack([self.last_states[prompt] for prompt in self.prompt_of[episodes]])
        own_uniform = torch.from_numpy(uniform[: len(episodes)]).to(hidden.device)
        return self.draw(hidden, self.network.logits(hidden), own_uniform).cpu().numpy()

    def copy_recurrent_states(self, episodes: Episodes) -> None:
        """Copies each episode's linear-attention states from the prompt's strip to the response's strip."""
        sources = to_device([self.prompt_strips.strip_of[self.prompt_of[episodes]]], self.network.device)
        targets = to_device([self.response_strips.strip_of[episodes]], self.network.device)
        for name, states in self.prompt_strips.tensors.items():
            if name.kind == RECURRENT:
                self.response_strips.tensor(name, states)[targets.to(states.device)] = states[sources.to(states.device)]

    def extend(self, episodes: Episodes, lengths: np.ndarray, tokens: list[Tokens]) -> None:
        network = self.network
        additions = []
        for episode, length, added in zip(episodes, lengths, tokens, strict=True):
            prompt = self.prompt_of[episode]
            addition = Addition(
                tokens=added,
                strip=int(self.response_strips.strip_of[episode]),
                filled=int(length) - 1,  # the latest token is not yet cached
                prompt_strip=int(self.prompt_strips.strip_of[prompt]),
                prompt_length=int(self.prompt_lengths[prompt]),
            )
            additions.append(addition)
        as_prompts = [Example(added, NO_ANSWER) for added in tokens]  # only for `memory.group` to read the lengths
        for group in self.memory.group(network, as_prompts):
            chosen = [additions[index] for index in group]
            row = Extension(chosen, self.prompt_strips, self.response_strips, network.device, network.kernels)
            network.run(row.ids, row.positions, row=row)

    def release(self, ended: Episodes) -> None:
        """Frees the strips of ended episodes and of prompts with no episode left, and may shrink the cache."""
        self.response_strips.take_back(ended)
        np.subtract.at(self.unended_per_prompt, self.prompt_of[ended], 1)
        prompt_indices = np.unique(self.prompt_of[ended])
        self.prompt_strips.take_back(prompt_indices[self.unended_per_prompt[prompt_indices] == 0])
        # Free strips stay if waiting episodes will take them, flash attention skips them, or a graph needs its tensors.
        if self.waiting_count or self.kernel == AttentionKernel.FLASH or self.graph.enabled:
            return
        for strips in (self.prompt_strips, self.response_strips):
            in_use = strips.count - len(strips.free)
            if in_use <= USED_SHARE * strips.count:
                strips.drop_free()

    def batch_rows(self, live: int) -> int:
        """Returns the next step's batch size: `live`, or a CUDA graph's fixed size, which idle rows fill up.

        Drops the graph once few enough episodes are left, so that a smaller graph is recorded.
        """
        if not self.graph.enabled:
            return live
        smaller = self.graph_rows // GRAPH_SHRINKING
        unended = int(self.unended_per_prompt.sum())  # includes episodes that wait for their environments
        if not self.waiting_count and max(unended, SMALLEST_GRAPH) <= smaller:
            self.graph_rows = smaller
            self.graph.forget()
        return self.graph_rows

    def step(self, running: Episodes, lengths: np.ndarray, tokens: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        rows = self.batch_rows(len(running))
        prompt_indices = self.prompt_of[running]
        prompt_lengths = self.prompt_lengths[prompt_indices]
        # Attention reads the first `span` slots of each strip. A slot holds one token.
        if self.graph.enabled:  # a graph has one shape for all steps
            rows_per_prompt = self.largest_group
            prompt_span, response_span = self.prompt_strips.capacity, self.response_strips.capacity
        else:
            rows_per_prompt = int(np.bincount(prompt_indices).max())
            prompt_span, response_span = whole_slots(prompt_lengths.max()), whole_slots(lengths.max())

        def forward(inputs: StepInputs[Tensor]) -> Tensor:
            of_prompts = StripReader(inputs.of_prompts, self.prompt_strips.capacity, prompt_span)
            of_responses = StripReader(inputs.of_responses, self.response_strips.capacity, response_span)
            step = DecodingStep(self.prompt_strips, self.response_strips, of_prompts, of_responses, self.kernel)
            positions = inputs.of_prompts.position  # counted from the prompt's start, so in the whole sequence
            hidden = self.network.run(inputs.tokens[:, None], positions[:, None], row=step)[:, 0]
            return self.draw(hidden, self.network.logits(hidden), inputs.uniform.float())

        idle = np.zeros(rows - len(running), np.int64)
        # `readers` tells each row which strip to read. `seats` is the most rows that read one strip.
        inputs = StepInputs(
            tokens=np.concatenate([tokens, idle]),
            uniform=np.concatenate([uniform, idle], dtype=np.float64),
            of_prompts=self.prompt_strips.readers(
                prompt_indices,
                lengths=prompt_lengths,
                positions=prompt_lengths + lengths - 1,
                rows=rows,
                seats=rows_per_prompt,
            ),
            of_responses=self.response_strips.readers(
                running, lengths=lengths, positions=lengths - 1, rows=rows, seats=1
            ),
        )
        drawn = self.graph.run(forward, inputs, self.network.device)
        return drawn.cpu().numpy()[: len(running)]  # the step's one wait for the device


def distinct_neighbours(prompts: list[Tokens]) -> tuple[list[Tokens], np.ndarray]:
    """Returns the prompts without consecutive repeats, and each given prompt's index in that shorter list."""
    distinct: list[Tokens] = []
    places = []
    for prompt in prompts:
        if not distinct or not np.array_equal(prompt, distinct[-1]):
            distinct.append(prompt)
        places.append(len(distinct) - 1)
    return distinct, np.array(places)


class LibraryDecoder:
    """For every other model, through the model's forward and cache: one batch after another, padded on the left."""

    can_extend = False

    def __init__(self, network: Network, prompts: list[Tokens], batch_size: int, draw: Draw) -> None:
        self.network = network
        self.prompts = prompts
        self.batch_size = batch_size
        self.draw = draw
        self.running = np.zeros(0, np.int64)
        self.cache: Any = None
        self.mask = torch.empty(0)  # [running, tokens so far]

    def start(self, waiting: Episodes, uniform: np.ndarray) -> np.ndarray:
        if len(self.running):  # the next batch starts only when the current batch has ended
            return np.zeros(0)
        self.running = waiting[: self.batch_size]
        self.cache = None
        ids, self.mask = pad_left([self.prompts[episode] for episode in self.running], self.network.device)
        return self.forward(ids, uniform[: self.batch_size])

    def step(self, running: Episodes, lengths: np.ndarray, tokens: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        self.mask = F.pad(self.mask, (0, 1), value=1)
        return self.forward(to_device([tokens], self.network.device)[:, None], uniform)

    def extend(self, episodes: Episodes, lengths: np.ndarray, tokens: list[Tokens]) -> None:
        raise NotImplementedError("transformers' caches take equally many tokens for every sequence")

    def release(self, ended: Episodes) -> None:
        kept = np.flatnonzero(~np.isin(self.running, ended))
        self.running = self.running[kept]
        self.mask = self.mask[kept]
        if len(kept):
            self.cache.reorder_cache(torch.from_numpy(kept))

    def forward(self, ids: Tensor, uniform: np.ndarray) -> np.ndarray:
        """Runs the model on the new `ids`, [running, new tokens], and returns a row of `Draw` for each episode."""
        model, new = self.network.model, ids.shape[1]
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -new:]
        # A purely recurrent model takes a mask of the new tokens alone.
        has_attention = hasattr(self.network.config, "num_attention_heads")
        mask = self.mask if has_attention else self.mask[:, -new:]
        with head_inputs(model) as states:  # the hidden states that reach lm_head
            output = model(
                ids, attention_mask=mask, position_ids=positions, cache=self.cache, use_cache=True, logits_to_keep=1
            )
        self.cache = output.cache  # transformers' newer name for `past_key_values`
        hidden = states[-1][:, -1].to(ids.device)
        return self.draw(hidden, output.logits[:, -1], torch.from_numpy(uniform).to(ids.device)).cpu().numpy()
