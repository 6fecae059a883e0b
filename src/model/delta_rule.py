"""The gated delta rule of Qwen3.5's linear attention (Yang et al., arXiv 2412.06464), over a packed row.

A packed row holds several sequences side by side. A beginning that sequences share is stored only once. A place is a
token's index in the row.
"""

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from src.devices import to_device
from src.model.attention import segment_mask

CHUNK = 64  # tokens
UNIT_EPSILON = 1e-6  # as in transformers and flash-linear-attention


class DeltaInputs(NamedTuple):
    query: Tensor  # [tokens, key heads, key size]
    key: Tensor
    value: Tensor  # [tokens, value heads, value size]
    decay: Tensor  # [tokens, value heads], in logarithms
    beta: Tensor  # [tokens, value heads]


class Stretch(NamedTuple):
    """A range of places in a row. A sequence holds either all of the range, in order, or none of it."""

    start: int
    end: int
    parent: int  # the preceding stretch, by its index in the level above


class Levels:
    """A row's stretches, in a level for each depth. A stretch starts from the state in which its parent ended."""

    def __init__(self, levels: list[list[Stretch]], last_places: Sequence[int], device: torch.device) -> None:
        """`last_places` has the place of each sequence's last token."""
        self.levels = levels
        self.device = device
        self.stretches = list(itertools.chain(*levels))
        self.counts = [len(level) for level in levels]
        # For each level, its stretches' parents. None if the parents are the whole level above, in the same order.
        self.parents: list[Tensor | None] = [None]
        for above, level in itertools.pairwise(levels):
            parents = [stretch.parent for stretch in level]
            is_straight = parents == list(range(len(above)))
            self.parents.append(None if is_straight else to_device([np.array(parents)], device))

        ending_at: dict[int, tuple[int, int]] = {}
        for depth, level in enumerate(levels):
            ending_at |= {stretch.end - 1: (depth, index) for index, stretch in enumerate(level)}
        self.last_stretches = [ending_at[place] for place in last_places]  # (depth, index) for each sequence

    def starting_states(self, depth: int, above: Tensor) -> Tensor:
        """Returns the state from which each stretch at this depth starts, given the last states of the level above."""
        parents = self.parents[depth]
        return above if parents is None else above.index_select(0, parents.to(above.device))

    def last_states(self, by_level: Sequence[Tensor]) -> list[Tensor]:
        """Picks each sequence's final state from the states in which each level's stretches ended."""
        return [by_level[depth][index] for depth, index in self.last_stretches]


class ChunkLayout(NamedTuple):
    levels: Levels
    places: Tensor  # [chunks x CHUNK]: in the row. A short chunk is filled up with its last token
    is_token: Tensor  # [chunks, 1, CHUNK, 1]
    order: Tensor  # [tokens]: where each of the row's tokens lies in `places`


class SequenceTree:
    """Sequences that share their beginnings form a tree, along which a recurrent state flows."""

    def __init__(self, places: Sequence[np.ndarray], device: torch.device) -> None:
        """`places` has an array for each sequence: where its tokens lie in the row."""
        self.device = device
        self.last_places = [int(own[-1]) for own in places]
        self.previous = np.full(max(self.last_places) + 1, -1)  # for each place, the preceding token's place, or -1
        for own in places:
            self.previous[own[1:]] = own[:-1]

    def levels(self, longest: int) -> Levels:
        """Cuts the row into stretches of at most `longest` tokens, and groups them by their depth in the tree."""
        # A branch starts at a place whose `previous` is not its left neighbour in the row. The row is cut before each
        # branch's start, after that start's `previous`, and after each sequence's end.
        left_neighbours = np.arange(len(self.previous)) - 1
        branch_starts = np.flatnonzero(self.previous != left_neighbours)
        cuts = {0, *branch_starts.tolist(), *(self.previous[branch_starts] + 1).tolist()}
        cuts.update(place + 1 for place in self.last_places)

        levels: list[list[Stretch]] = []
        # By a stretch's last place: its depth, and its index in that level. `previous` is -1 at a sequence's first
        # token, so the entry for -1 puts a stretch that begins there at depth 0.
        ending_at = {-1: (-1, 0)}
        for cut, next_cut in itertools.pairwise(sorted(cuts)):
            for start in range(cut, next_cut, longest):
                parent_depth, parent = ending_at[int(self.previous[start])]
                depth = parent_depth + 1
                if depth == len(levels):
                    levels.append([])
                stretch = Stretch(start, min(start + longest, next_cut), parent)
                ending_at[stretch.end - 1] = (depth, len(levels[depth]))
                levels[depth].append(stretch)
        return Levels(levels, self.last_places, self.device)

    @functools.cached_property
    def chunks(self) -> ChunkLayout:
        """The row cut into chunks of CHUNK places, in the order of their levels."""
        levels = self.levels(CHUNK)
        starts = np.array([[stretch.start] for stretch in levels.stretches])
        ends = np.array([[stretch.end] for stretch in levels.stretches])
        places = starts + np.arange(CHUNK)  # [chunks, CHUNK]
        is_token = places < ends
        token_slots = np.flatnonzero(is_token)  # the indices in the flattened `places` that are not filler
        order = token_slots[places[is_token].argsort()]
        return ChunkLayout(
            levels=levels,
            places=to_device([np.minimum(places, ends - 1).flatten()], self.device),
            is_token=to_device([is_token], self.device)[:, None, :, None],
            order=to_device([order], self.device),
        )

    @functools.cached_property
    def branches(self) -> tuple[Levels, Tensor, list[Tensor]]:
        """The row as flash-linear-attention takes it, in stretches of any length.

        Returns the levels, the row's places ordered level by level, and each level's `cu_seqlens`.
        """
        levels = self.levels(sys.maxsize)
        places = to_device([np.arange(stretch.start, stretch.end) for stretch in levels.stretches], self.device)
        lengths = ([stretch.end - stretch.start for stretch in level] for level in levels.levels)
        return levels, places, [to_device([np.cumsum([0, *own])], self.device) for own in lengths]


def unit_length(vectors: Tensor, scale: float = 1.0) -> Tensor:
    """Scales each vector along the last dimension to an L2 norm of `scale`."""
    size = vectors.shape[-1]
    # rms_norm takes the mean of the squares where L2 takes their sum, so `size` corrects the epsilon and the result.
    return F.rms_norm(vectors, (size,), eps=UNIT_EPSILON / size) * (scale * size**-0.5)


def delta_rule_in_chunks(
    inputs: DeltaInputs, tree: SequenceTree, *, keep_states: bool, start: Tensor | None = None
) -> tuple[Tensor, list[Tensor]]:
    """Returns the outputs, [tokens, value heads, size], and with `keep_states` each sequence's last state.

    The states begin at `start`, or else at zero. Only the state is computed in a loop over chunks. transformers'
    version does all its work in such a loop, on slices whose backward pass takes time quadratic in the length.
    """
    levels, *indices = tree.chunks
    places, is_token, order = (index.to(inputs.value.device) for index in indices)
    heads = inputs.value.shape[1]

    def in_chunks(vectors: Tensor) -> Tensor:
        """Turns [tokens, heads, size] into [chunks, heads, CHUNK, size], in float32."""
        chunks = vectors.index_select(0, places).unflatten(0, (-1, CHUNK)).transpose(1, 2)
        # `to` casts and reorders in one copy, but ignores `memory_format` if `chunks` is float32 already.
        return chunks.to(torch.float32, memory_format=torch.contiguous_format).contiguous()

    def for_value_heads(chunks: Tensor) -> Tensor:
        """Repeats each key head for the value heads that share it."""
        return chunks[:, :, None].expand(-1, -1, heads // chunks.shape[1], -1, -1).flatten(1, 2)

    with torch.autocast(inputs.value.device.type, enabled=False):
        key = unit_length(in_chunks(inputs.key))
        query = unit_length(in_chunks(inputs.query), scale=key.shape[3] ** -0.5)
        value = in_chunks(inputs.value)
        # Filler neither writes to the state nor decays it.
        beta = in_chunks(inputs.beta[..., None]) * is_token
        decay = (in_chunks(inputs.decay[..., None]) * is_token).cumsum(2)  # from the chunk's start

        # Within each chunk, [chunks, heads, CHUNK, CHUNK].
        causal = segment_mask(CHUNK, prefix=0, window=None, dtype=decay.dtype, device=decay.device)  # 0 or -inf
        between = (decay - decay.mT + causal).exp()  # the share of a token's write that is left at a later token
        overlaps = for_value_heads(key @ key.mT) * between * beta
        scores = for_value_heads(query @ key.mT) * between
        # A token's update to the state depends on the chunk's earlier updates, through `overlaps` below the diagonal.
        # `solved` is the inverse of (identity + that triangle), and gives all of a chunk's updates at once.
        identity = torch.eye(CHUNK, device=decay.device)
        solved = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)

        key = for_value_heads(key)
        last_decay = decay[:, :, -1:]
        # A chunk that begins in `state` has the updates `writes - reads @ state`.
        writes = (solved * beta.mT) @ value
        reads = (solved * (beta * decay.exp()).mT) @ key
        keys_at_end = (key * (last_decay - decay).exp()).mT  # each decayed from its token to the chunk's end

        # From chunk to chunk. A state is [chunks of a level, heads, key size, value size].
        state = value.new_zeros(levels.counts[0], heads, key.shape[3], value.shape[3]) if start is None else start
        first_states, last_states, updates = [], [], []
        by_level = (part.split(levels.counts) for part in (writes, reads, keys_at_end, last_decay.exp()))
        for depth, (write, read, keys, kept_share) in enumerate(zip(*by_level, strict=True)):
            state = levels.starting_states(depth, state)
            first_states.append(state)
            updates.append(add_product(write, read, state, sign=-1))
            state = add_product(state * kept_share, keys, updates[-1], sign=1)
            last_states.append(state)

        # A token's query reads the chunk's first state, and the chunk's updates up to and including that token.
        from_states = (for_value_heads(query) * decay.exp()) @ torch.cat(first_states)
        outputs = add_product(from_states, scores, torch.cat(updates), sign=1)
    outputs = outputs.transpose(1, 2).to(inputs.value.dtype, memory_format=torch.contiguous_format)
    return outputs.flatten(0, 1).index_select(0, order), levels.last_states(last_states) if keep_states else []


def add_product(total: Tensor, left: Tensor, right: Tensor, sign: int) -> Tensor:
    """`total + sign * left @ right` in one operator."""
    return torch.baddbmm(total.flatten(0, 1), left.flatten(0, 1), right.flatten(0, 1), alpha=sign).view(total.shape)


def delta_rule_by_fla(inputs: DeltaInputs, tree: SequenceTree, *, keep_states: bool) -> tuple[Tensor, list[Tensor]]:
    """Computes what `delta_rule_in_chunks` does, with one call of flash-linear-attention for each level."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    levels, places, cu_seqlens = tree.branches
    places = places.to(inputs.value.device)
    level_tokens = [sum(stretch.end - stretch.start for stretch in level) for level in levels.levels]
    by_level = (part.index_select(0, places)[None].split(level_tokens, 1) for part in inputs)
    outputs: list[Tensor] = []
    states: list[Tensor] = []
    for depth, (query, key, value, decay, beta) in enumerate(zip(*by_level, strict=True)):
        output, state = chunk_gated_delta_rule(
            query,
            key,
            value,
            g=decay,
            beta=beta,
            initial_state=levels.starting_states(depth, states[-1]) if depth else None,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=cu_seqlens[depth].to(places.device),
        )
        outputs.append(output[0])
        states.append(state)
    return torch.cat(outputs).index_select(0, places.argsort()), levels.last_states(states) if keep_states else []


def delta_rule_step(inputs: DeltaInputs, state: Tensor) -> Tensor:
    """Advances each sequence by one token, and returns the outputs, [sequences, value heads, value size].

    `state`, [sequences, value heads, key size, value size], is changed in place.
    """
    copies = inputs.value.shape[1] // inputs.key.shape[1]
    with torch.autocast(state.device.type, enabled=False):
        key = unit_length(inputs.key.float()).repeat_interleave(copies, 1)[:, :, None]
        query = unit_length(inputs.query.float(), scale=key.shape[3] ** -0.5).repeat_interleave(copies, 1)[:, :, None]
        state.mul_(inputs.decay.float().exp()[..., None, None])
        update = (inputs.value[:, :, None] - key @ state) * inputs.beta[..., None, None]
        state.addcmul_(key.mT, update)
        return (query @ state)[:, :, 0].to(inputs.value.dtype)
