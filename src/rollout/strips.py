"""The decoder's cache: a strip of slots for each prompt and for each response, and attention over strips.

A slot holds one token's key and value. A row is one sequence of a decoding step's batch. Idle rows pad the batch to a
CUDA graph's fixed size, and the other rows are live.

Several rows may read one prompt's strip. Each of these rows has a seat, its place among that strip's readers, so that
attention can run with the strips as its batch.
"""

import enum
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from src.devices import to_device
from src.model.attention import AttentionSpec, additive_mask, attention_with_log_sum, has_flash_attention
from src.patches import Segments, flash_attention

Array = TypeVar("Array", np.ndarray, Tensor)
SLOT_MULTIPLE = 16  # attention kernels want a mask's width to be a multiple of this


def whole_slots(count: int) -> int:
    """Rounds up to a multiple of SLOT_MULTIPLE."""
    return count + -count % SLOT_MULTIPLE


class Entry(NamedTuple):
    """Names one of a layer's cached tensors."""

    kind: str  # keys, values or a recurrent state
    call: int  # the layer's place in a pass, since some models run one module several times


class Readers(NamedTuple, Generic[Array]):
    """Which strip each row of a step reads. Rows that read one strip are neighbours, and form a run."""

    strip: Array  # [rows]
    length: Array  # [rows]: the strip's filled slots
    position: Array  # [rows]: the position of the row's token, counted from the strip's first slot
    run_starts: Array  # [rows + 1]: each run's first row, padded with the number of rows
    seating: Array  # [strips, seats]: each strip's rows, padded with row 0
    seat: Array  # [rows]: the row's place in the flattened seating


class Strips:
    """Equally long strips, each lent to one holder (a prompt or a response) at a time.

    Each of `tensors` has the strips as its first dimension.

    strip 0:  k k k k k . . .      k is a token's key and value, and . is free
    strip 1:  k k . . . . . .
    spare:    k . . . . . . .      for the idle rows that fill a graph's batch
    """

    def __init__(self, count: int, capacity: int, holders: int, *, has_spare: bool = False) -> None:
        """Makes `count` strips of at least `capacity` slots, for prompts or responses numbered below `holders`."""
        self.count = count + 1 if has_spare else count
        self.capacity = whole_slots(capacity)
        self.free = list(reversed(range(count)))
        self.strip_of = np.full(holders, -1)
        self.tensors: dict[Entry, Tensor] = {}

    def lend(self, holders: np.ndarray) -> None:
        self.strip_of[holders] = [self.free.pop() for _ in holders]

    def take_back(self, holders: np.ndarray) -> None:
        self.free += self.strip_of[holders].tolist()
        self.strip_of[holders] = -1

    def drop_free(self) -> None:
        """Shrinks every tensor to the strips that are in use, and renumbers the strips."""
        holders = np.flatnonzero(self.strip_of >= 0)
        for name, tensor in self.tensors.items():
            self.tensors[name] = tensor.index_select(0, to_device([self.strip_of[holders]], tensor.device))
        self.strip_of[holders] = np.arange(len(holders))
        self.count = len(holders)
        self.free = []

    def tensor(self, name: Entry, like: Tensor, *, has_slots: bool = False) -> Tensor:
        """Returns the tensor of that name, [strips, ...] or [strips, slots, ...]. The tensor starts as zeros.

        `like` gives the dtype, the device, and all dimensions after its first.
        """
        if name not in self.tensors:
            leading = (self.count, self.capacity) if has_slots else (self.count,)
            self.tensors[name] = like.new_zeros(*leading, *like.shape[1:])
        return self.tensors[name]

    def write(self, name: Entry, slots: Tensor, states: Tensor) -> Tensor:
        """Stores the states at `slots`, which are numbered through all strips. Returns that name's whole tensor."""
        stored = self.tensor(name, states, has_slots=True)
        stored.flatten(0, 1).index_copy_(0, slots.to(states.device), states)
        return stored

    def readers(
        self, holders: np.ndarray, *, lengths: np.ndarray, positions: np.ndarray, rows: int, seats: int
    ) -> Readers[np.ndarray]:
        """Returns which strip each of a step's `rows` reads. `seats` is the most rows that read one strip.

        The live rows come first, and `holders`, `lengths` and `positions` have a value for each live row. A live row
        reads its holder's strip. An idle row reads one slot of the last strip.
        """
        strips = self.strip_of[holders]
        live = np.arange(len(strips))
        starts_run = np.diff(strips, prepend=-1) != 0
        live_starts = live[starts_run]
        run_of_row = starts_run.cumsum() - 1
        place_in_run = live - live_starts[run_of_row]
        seat = strips * seats + place_in_run
        seating = np.zeros(self.count * seats, np.int64)
        seating[seat] = live
        idle_starts = np.arange(len(live), rows)  # each idle row is a run of its own

        def filled_up(values: np.ndarray, filler: int, length: int = rows) -> np.ndarray:
            return np.concatenate([values, np.full(length - len(values), filler)])

        return Readers(
            strip=filled_up(strips, self.count - 1),
            length=filled_up(lengths, 1),
            position=filled_up(positions, 0),
            run_starts=filled_up(np.concatenate([live_starts, idle_starts]), filler=rows, length=rows + 1),
            seating=seating.reshape(self.count, seats),
            seat=filled_up(seat, 0),
        )


class AttentionKernel(enum.StrEnum):
    """For decoding, the fastest first. A layer that doesn't suit a kernel takes the next kernel."""

    FLASH = "flash attention"  # reads only the filled slots
    MASKED = "fused attention"
    EXPLICIT = "matrix products"


class PartialAttention(NamedTuple):
    """Attention over some of the keys.

    Query heads that share a key head are laid out like tokens, so that the key head's keys are read only once.
    """

    output: Tensor  # [rows, query heads of a key head, key heads, size]
    log_sum: Tensor  # [rows, query heads of a key head, key heads], of the exponentials of the scores


class StripReader:
    """Attention over the prompts' or the responses' strips during one step. Layers share the masks and segments."""

    def __init__(self, readers: Readers[Tensor], capacity: int, span: int) -> None:
        """Without flash attention, the first `span` slots of every strip are read."""
        self.readers = readers
        self.capacity = capacity
        self.span = span
        self.known_segments: dict[tuple, Segments] = {}
        self.known_masks: dict[tuple, Tensor] = {}

    def segments(self, window: int | None, group: int, device: torch.device) -> Segments:
        key = (window, group, device)
        if key not in self.known_segments:
            self.known_segments[key] = self.make_segments(*key)
        return self.known_segments[key]

    def mask(self, window: int | None, group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        key = (window, group, dtype, device)
        if key not in self.known_masks:
            self.known_masks[key] = self.make_mask(*key)
        return self.known_masks[key]

    def first_visible(self, window: int | None) -> Tensor:
        """Returns the first slot that each row attends to, counted within the row's strip, [rows].

        Each row sees at least its strip's last token, since no kernel copes with a row that sees nothing.
        """
        if not window:
            return torch.zeros_like(self.readers.length)
        return torch.minimum(self.readers.position + 1 - window, self.readers.length - 1).clamp(min=0)

    def is_out_of_sight(self, window: int) -> Tensor:
        """Whether each row's whole strip lies before the row's window, [rows]."""
        return self.readers.position + 1 - window >= self.readers.length

    def make_segments(self, window: int | None, group: int, device: torch.device) -> Segments:
        """Tells flash attention which slots each run of rows reads. `group` is the query heads per key head."""
        readers = self.readers
        rows, seats = len(readers.strip), readers.seating.shape[1]
        run_starts = readers.run_starts
        if window:  # each row is a run of its own, since each sees other slots
            run_starts = torch.arange(rows + 1, device=run_starts.device)
        # The padding of `run_starts` makes empty runs. Its value, `rows`, is no valid index.
        first_row_of_run = run_starts.clamp(max=rows - 1)
        first_slot = self.first_visible(window)
        return Segments(
            query_starts=(run_starts * group).to(device, torch.int32),
            key_starts=(readers.strip * self.capacity + first_slot)[first_row_of_run].to(device, torch.int32),
            longest_query=group if window else group * seats,
            longest_key=self.capacity,
            key_counts=(readers.length - first_slot)[first_row_of_run[:-1]].to(device, torch.int32),
        )

    def make_mask(self, window: int | None, group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Returns the additive mask of the slots that each row sees, [strips, 1, seats x group, span].

        `group` is the query heads per key head.
        """
        seating = self.readers.seating[:, :, None]
        slots = torch.arange(self.span, device=seating.device)
        is_visible = (slots >= self.first_visible(window)[seating]) & (slots < self.readers.length[seating])
        return additive_mask(is_visible, dtype).repeat_interleave(group, 1)[:, None].to(device)

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, spec: AttentionSpec, kernel: AttentionKernel
    ) -> PartialAttention:
        """Returns each row's attention over its strip.

        The query is [rows, query heads of a key head, key heads, size]. Keys and values are [strips, slots, key heads,
        size].
        """
        rows, group = query.shape[:2]
        if kernel == AttentionKernel.FLASH and not spec.cap and has_flash_attention(query, values):
            segments = self.segments(spec.window, group, query.device)
            query, keys, values = (part.flatten(0, 1) for part in (query, keys, values))
            output, log_sum = flash_attention(query, keys, values, segments, spec.scale, causal=False)
            return PartialAttention(output.unflatten(0, (rows, group)), log_sum.T.unflatten(0, (rows, group)))

        # The queries are grouped by the strip that they read, and the results are put back in the order of the rows.
        seating = self.readers.seating.to(query.device)
        seated = query.index_select(0, seating.flatten())
        seated = seated.view(len(seating), -1, *query.shape[2:])  # [strips, seats x group, key heads, size]
        results = attention_with_log_sum(
            seated.transpose(1, 2),
            keys[:, : self.span].transpose(1, 2),
            values[:, : self.span].transpose(1, 2),
            self.mask(spec.window, group, query.dtype, query.device),
            spec,
            may_fuse=kernel != AttentionKernel.EXPLICIT,
        )
        seat = self.readers.seat.to(query.device)
        by_seat = (part.transpose(1, 2).unflatten(1, (-1, group)).flatten(0, 1) for part in results)
        return PartialAttention(*(part.index_select(0, seat) for part in by_seat))


def merged_attention(first: PartialAttention, second: PartialAttention, sinks: Tensor | None) -> Tensor:
    """Attention over both parts' keys, [rows, key heads, query heads of a key head, size].

    `sinks` has each head's score of attending to nothing, in a model with attention sinks.
    """
    # Of one softmax over all keys, the second part gets exp(second) / (exp(first) + exp(second)).
    second_share = torch.sigmoid(second.log_sum - first.log_sum)
    output = torch.lerp(first.output, second.output, second_share[..., None].to(first.output.dtype))
    if sinks is not None:
        log_sum = torch.logaddexp(first.log_sum, second.log_sum)
        _, group, key_heads = log_sum.shape
        sinks = sinks.view(key_heads, group).T  # laid out like a row of `log_sum`
        keys_share = F.sigmoid(log_sum - sinks)  # of the softmax. The sink gets the rest, and adds no output
        output = output * keys_share[..., None].to(output.dtype)
    return output.transpose(1, 2)
