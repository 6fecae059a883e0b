"""From the tokens so far to the state that predicts the next, for a batch of sequences."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from src.devices import is_gpu, pad_left, to_device
from src.model.attention import AttentionSpec, attention, causal_mask, explicit_attention
from src.model.network import Network
from src.model.packing import RecurrentState, Row
from src.model.sources import context_length
from src.rollout.graphs import GraphRunner
from src.sequences import NO_ANSWER, Example, Tokens


class Decoder(Protocol):
    hidden: Tensor  # [sequences, width]

    def logits(self) -> Tensor: ...

    def step(self, tokens: Tensor) -> None: ...

    def worth_shrinking(self, alive: int) -> bool: ...

    def keep(self, sequences: list[int]) -> None: ...


class Prefill(NamedTuple):
    row: Row
    rows: Tensor  # of each prompt in the cache
    places: Tensor  # of each prompt token in the packed row, where prompts may share it
    owners: Tensor  # the cache row of each prompt token


PROMPT, FREE, NOBODY = -1, -2, -3  # owners of a slot in the cache, beside the sequences' numbers
HEADROOM = 128  # tokens that each sequence is at least given room for at a time
SLOT_MULTIPLE = 16  # which attention kernels want of a mask's width
LIVE_ROWS = 0.7  # the cache is rebuilt when no more than this share of its rows has a sequence left
LARGE_BATCH = 64  # sequences, from which on a GPU gains by recording a graph for half as many


class Seating(NamedTuple):
    """Where the live sequences are, on the device. A graph advances `slot` and `lengths` in place."""

    table: Tensor  # [prompts, seats]: the sequence in each seat among a row's queries, or NOBODY
    seat: Tensor  # [sequences]: its place in the flattened table
    row: Tensor  # [sequences]
    number: Tensor  # [sequences]
    slot: Tensor  # [sequences]: where its next key and value go
    stride: Tensor  # [sequences]: from one of its slots to the next
    lengths: Tensor  # [prompts]: a row's sequences are equally long


class GroupCache:
    """Keys and values with one row for each prompt: the prompt's once, then its sequences' in the order of arrival.

        row 0:  P P P P 0 1 2 0 1 2 0 2 . . .     sequences 0 to 2, of which 1 ended after two tokens
        row 1:  P P 3 4 3 4 3 4 . . . . . . .     P is the prompt's slot, and . is free

    A mask shows each sequence the prompt and its own slots. When a row is full, or enough rows have no sequence left,
    the cache is built anew from what is alive. The model's layers call `attend` and `mix`.
    """

    def __init__(
        self, device: torch.device, prompt_lengths: np.ndarray, rows: np.ndarray, new_tokens: int, graph: GraphRunner
    ) -> None:
        self.device = device
        self.graph = graph
        self.prompt_lengths = prompt_lengths
        self.rows = rows  # of each live sequence
        self.numbers = np.arange(len(rows))  # of each live sequence
        self.used = prompt_lengths  # slots of each row
        self.generated = 0
        self.remaining = new_tokens

        self.keys_and_values: dict[int, list[Tensor]] = {}  # by layer, [prompts, heads, slots, size]
        self.states: dict[int, list[Tensor]] = {}  # by linear-attention layer, [sequences, ...]
        slots = np.arange(self.capacity())
        self.owner = self.put(np.where(slots < self.used[:, None], PROMPT, FREE))  # [prompts, slots]
        self.position = self.put(np.tile(slots, (len(prompt_lengths), 1)))  # [prompts, slots]
        self.seating = self.new_seating()

        # Of the pass under way.
        self.depths = itertools.count()  # of its layers, since some models run one module several times
        self.prefill: Prefill | None = None
        self.masks: dict[Any, Tensor] = {}

    def put(self, array: np.ndarray) -> Tensor:
        return to_device([array], self.device)

    def counts(self) -> np.ndarray:
        """The live sequences of each row."""
        return np.bincount(self.rows, minlength=len(self.prompt_lengths))

    def capacity(self) -> int:
        room = min(max(HEADROOM, self.generated // 2), self.remaining)
        return math.ceil((self.used + self.counts() * room).max() / SLOT_MULTIPLE) * SLOT_MULTIPLE

    def is_full(self) -> bool:
        return (self.used + self.counts()).max() > self.owner.shape[1]

    def new_seating(self) -> Seating:
        counts = self.counts()
        first_of_row = counts.cumsum() - counts
        seat = np.arange(len(self.rows)) - first_of_row[self.rows]
        table = np.full((len(counts), counts.max()), NOBODY)
        table[self.rows, seat] = self.numbers
        self.graph.forget()
        return Seating(
            table=self.put(table),
            seat=self.put(self.rows * counts.max() + seat),
            row=self.put(self.rows),
            number=self.put(self.numbers),
            slot=self.put(self.used[self.rows] + seat),
            stride=self.put(counts[self.rows]),
            lengths=self.put(self.prompt_lengths + self.generated),
        )

    def select_states(self, sequences: np.ndarray) -> None:
        for parts in self.states.values():
            parts[:] = [part[self.put(sequences).to(part.device)] for part in parts]

    def keep(self, sequences: list[int]) -> None:
        self.rows = self.rows[sequences]
        self.numbers = self.numbers[sequences]
        self.select_states(np.array(sequences))
        if np.count_nonzero(self.counts()) <= LIVE_ROWS * len(self.used):
            self.rebuild()
        else:
            self.seating = self.new_seating()

    def rebuild(self) -> None:
        """Drop the rows and slots of ended sequences, and make room for more tokens."""
        live_rows, self.rows = np.unique(self.rows, return_inverse=True)
        self.prompt_lengths = self.prompt_lengths[live_rows]
        self.used = self.prompt_lengths + self.counts() * self.generated
        size = self.capacity()

        rows = self.put(live_rows)[:, None]  # [prompts, 1]
        owner = self.owner[rows[:, 0]]
        is_dead = (owner != PROMPT) & ~torch.isin(owner, self.put(self.numbers))
        live_first = is_dead.int().argsort(dim=1, stable=True)
        slots = F.pad(live_first, (0, size))[:, :size]  # [prompts, size]: the old slot of each new one
        is_used = self.put(np.arange(size) < self.used[:, None]).bool()
        self.owner = self.owner[rows, slots].where(is_used, FREE)
        self.position = self.position[rows, slots]
        for parts in self.keys_and_values.values():
            own_rows, own_slots = rows.to(parts[0].device), slots.to(parts[0].device)
            parts[:] = [part[own_rows, :, own_slots].transpose(1, 2).contiguous() for part in parts]
        self.seating = self.new_seating()

    def reserve_slots(self) -> None:
        """The host's part of a step: one more slot for each sequence."""
        if self.is_full():
            self.rebuild()
        self.used = self.used + self.counts()
        self.generated += 1
        self.remaining -= 1

    def begin_pass(self, prefill: Prefill | None = None) -> None:
        self.depths = itertools.count()
        self.prefill = prefill
        self.masks = {}

    def claim_slots(self) -> Tensor:
        """The device's part of a step. Returns the position of each sequence's new token."""
        seating = self.seating
        positions = seating.lengths[seating.row]
        self.owner[seating.row, seating.slot] = seating.number
        self.position[seating.row, seating.slot] = positions
        return positions

    def advance(self) -> None:
        self.seating.lengths.add_(1)
        self.seating.slot.add_(self.seating.stride)

    def mask(self, window: int | None, heads: int, like: Tensor) -> Tensor:
        """[prompts, 1, heads x seats, slots]. A graph has one shape, so it looks at the free slots too."""
        key = (window, heads, like.device)
        if key not in self.masks:
            span = self.owner.shape[1] if self.graph.enabled else int(self.used.max())
            owner = self.owner[:, None, :span]  # [prompts, 1, slots]
            is_visible = (owner == PROMPT) | (owner == self.seating.table[:, :, None])  # [prompts, seats, slots]
            distance = self.seating.lengths[:, None, None] - self.position[:, None, :span]
            mask = causal_mask(distance.where(is_visible, -1), window, like.dtype)[:, None].to(like.device)
            self.masks[key] = mask if mask.shape[2] == 1 else mask.repeat(1, 1, heads, 1)
        return self.masks[key]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """In a prefill, [1, heads, tokens, size] each. In a step, [sequences, heads, 1, size]."""
        layer = next(self.depths)
        if layer not in self.keys_and_values:
            prompts, slots = self.owner.shape
            empty = [new.new_zeros(prompts, new.shape[1], slots, new.shape[3]) for new in (key, value)]
            self.keys_and_values[layer] = empty
        stored_and_new = zip(self.keys_and_values[layer], (key, value), strict=True)

        if self.prefill:
            row = self.prefill.row
            places, owners = self.prefill.places.to(key.device), self.prefill.owners.to(key.device)
            positions = row.positions[0, self.prefill.places].to(key.device)
            for stored, new in stored_and_new:
                stored[owners, :, positions] = new[0].transpose(0, 1)[places]
            return row.attend(query, key, value, spec)

        for stored, new in stored_and_new:
            stored[self.seating.row.to(new.device), :, self.seating.slot.to(new.device)] = new[:, :, 0]
        return self.attend_to_cache(query, *self.keys_and_values[layer], spec=spec)

    def attend_to_cache(self, query: Tensor, keys: Tensor, values: Tensor, *, spec: AttentionSpec) -> Tensor:
        """A row's sequences, and the query heads that share a key head, act as tokens: the cache is read once."""
        prompts, seats = self.seating.table.shape
        _, heads, _, size = query.shape
        key_heads = keys.shape[1]
        mask = self.mask(spec.window, heads // key_heads, keys)
        span = mask.shape[3]

        taken = self.seating.seat.to(query.device)
        has_empty_seats = len(query) < prompts * seats
        if has_empty_seats:
            query = query.new_zeros(prompts * seats, *query.shape[1:]).index_copy_(0, taken, query)
        query = query.view(prompts, seats, heads, size).transpose(1, 2).reshape(prompts, key_heads, -1, size)
        if spec.sinks is not None:
            spec = spec._replace(sinks=spec.sinks[:, None].expand(-1, seats).flatten())

        # A GPU's fused kernel works in parallel over rows and heads only, of which groups leave too few.
        method = explicit_attention if seats > 1 and is_gpu(keys.device) else attention
        output = method(query, keys[:, :, :span], values[:, :, :span], mask, spec)
        output = (
            output.reshape(prompts, heads, seats, -1).transpose(1, 2).flatten(0, 1)
        )  # [prompts x seats, heads, size]
        return output.index_select(0, taken) if has_empty_seats else output

    def mix(self, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        """A linear-attention layer. Until the prefill ends, its states are one for each prompt."""
        layer = next(self.depths)
        if self.prefill:
            state = RecurrentState()
            output = self.prefill.row.mix(forward, hidden, state)
        else:
            state = RecurrentState(*self.states[layer])
            output = forward(hidden, cache=state)

        parts = (state.inputs, state.memory)
        if layer not in self.states:
            self.states[layer] = [new.new_zeros(len(self.used), *new.shape[1:]) for new in parts]
        for stored, new in zip(self.states[layer], parts, strict=True):
            if self.prefill:
                stored[self.prefill.rows.to(new.device)] = new
            else:
                stored[:] = new
        return output


class GroupDecoder:
    """Decoding for models that pack. Sequences with one prompt share its computation and its cache."""

    def __init__(
        self,
        network: Network,
        prompts: list[Tokens],
        rows: np.ndarray,
        new_tokens: int,
        groups: list[list[int]],
        use_graph: bool,
    ) -> None:
        """`rows` gives each sequence's prompt, in order, and `groups` the prompts that are prefilled together."""
        self.network = network
        self.graph = GraphRunner(use_graph)
        prompt_lengths = np.array([len(prompt) for prompt in prompts])
        self.cache = GroupCache(network.device, prompt_lengths, rows, new_tokens, self.graph)

        hidden = torch.cat([self.prefill(group, [prompts[index] for index in group]) for group in groups])
        place_of_prompt = np.argsort(np.concatenate(groups))
        self.hidden = hidden[self.cache.put(place_of_prompt[rows])]
        self.cache.select_states(rows)

    def prefill(self, group: list[int], prompts: list[Tokens]) -> Tensor:
        row = Row([Example(prompt, NO_ANSWER) for prompt in prompts], self.network.device, self.network.flash)
        owners = np.repeat(group, [len(places) for places in row.places])
        put = self.cache.put
        self.cache.begin_pass(Prefill(row, put(np.array(group)), put(np.concatenate(row.places)), put(owners)))
        return self.network.run(row.ids, row.positions, row=self.cache)[0, row.predictors]

    def forward(self, tokens: Tensor) -> Tensor:
        self.cache.begin_pass()
        # In a graph, a sequence that has ended runs on for a while, perhaps to the end of the context.
        positions = self.cache.claim_slots().clamp(max=context_length(self.network.config) - 1)
        hidden = self.network.run(tokens[:, None], positions[:, None], row=self.cache)
        self.cache.advance()
        return hidden[:, 0]

    def logits(self) -> Tensor:
        return self.network.logits(self.hidden)

    def step(self, tokens: Tensor) -> None:
        self.cache.reserve_slots()
        self.hidden = self.graph.run(self.forward, tokens)

    def worth_shrinking(self, alive: int) -> bool:
        """A graph has one batch size. Recording another pays only for a batch large enough to load the GPU."""
        if not self.graph.is_recorded or self.cache.is_full():
            return True
        batch_size = len(self.cache.rows)
        return batch_size >= LARGE_BATCH and alive <= batch_size // 2

    def keep(self, sequences: list[int]) -> None:
        self.cache.keep(sequences)


class LibraryDecoder:
    """Decoding for every other model, through its own forward and cache, with the prompts padded on the left."""

    def __init__(self, network: Network, prompts: list[Tokens]) -> None:
        self.network, self.cache = network, None
        ids, self.mask = pad_left(prompts, network.device)
        self.forward(ids)

    def forward(self, ids: Tensor) -> None:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        # A purely recurrent model takes a mask of the new tokens alone.
        mask = self.mask if hasattr(self.network.config, "num_attention_heads") else self.mask[:, -ids.shape[1] :]
        options = {"attention_mask": mask, "position_ids": positions, "cache": self.cache, "logits_to_keep": 1}
        model, states = self.network.model, []
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])):
            output = model(input_ids=ids, use_cache=True, **options)
        self.cache, self.own_logits = output.cache, output.logits[:, -1]
        self.hidden = states[-1][:, -1].to(self.network.device)

    def logits(self) -> Tensor:
        return self.own_logits

    def step(self, tokens: Tensor) -> None:
        self.mask = F.pad(self.mask, (0, 1), value=1)
        self.forward(tokens[:, None])

    def worth_shrinking(self, alive: int) -> bool:
        return True

    def keep(self, sequences: list[int]) -> None:
        assert self.cache is not None
        self.cache.reorder_cache(torch.tensor(sequences))
        self.mask = self.mask[sequences]
