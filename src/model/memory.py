"""Decides how many tokens a forward pass takes, and how many layers are checkpointed.

An example is a prompt with its answers. A role, such as the policy or the reward, is a network with some of its
adapters active, and roles may share a network. To checkpoint a layer is to recompute it in the backward pass.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from src.devices import free_memory, gather, is_gpu, local_part
from src.errors import UserError
from src.model.network import ForwardPath, Network
from src.model.roles import Role
from src.model.sources import context_length
from src.options import TrainingOptions
from src.patches import Forward, replace_forward, wrapped_forward
from src.sequences import Example, T

PASS_SHARE = 0.75  # of the memory that the weights and the optimizer leave; the rest is lost to fragments
OPTIMIZER_COPIES = 3  # of each trained weight: its gradient and Adam's two moments
HEAD_BYTES = 2**30  # for a chunk of logits
BACKWARD_LAYERS = 2  # the backward pass also holds a recomputed layer, and that layer's gradients
PROBE_LENGTH = 32  # tokens, of the shorter of the two passes that measure memory
RECURRENT_PROBE_LENGTH = 64  # recurrent layers pad to chunks of this many tokens, so a shorter pass shows no growth
GPU_SATURATING_TOKENS = 16384  # longer rows cost memory and gain no speed
CPU_SATURATING_TOKENS = 1024
OVERHEAD_FACTOR = 2  # in a worthwhile pass, the tokens take this many times the memory of the fixed cost
SMALLEST_BUDGET = 256  # tokens. At or below this budget, running out of memory checkpoints all layers
OPEN_GROUPS = 8  # how many of the newest micro-batches are searched for room for an example


def saved_bytes(network: Network, tokens: int) -> int:
    """Measures the bytes that a forward pass over `tokens` tokens keeps for the backward pass, weights aside."""
    kept = {}

    def keep(tensor: Tensor) -> None:
        """Notes the size of a saved tensor's storage, once for all tensors that share the storage."""
        origin = tensor if tensor._base is None else tensor._base  # a view's `_base` is the tensor that it views
        if not isinstance(origin, nn.Parameter):
            kept[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
        network.hidden_states([network.random_example(tokens, 1)])  # a prompt of `tokens`, and an answer of one token
    return sum(kept.values())


class PassCost:
    """The memory that a training pass takes, extrapolated from two short passes."""

    def __init__(self, network: Network) -> None:
        has_only_attention = network.path == ForwardPath.PACKED and not network.delta_layers
        length = PROBE_LENGTH if has_only_attention else RECURRENT_PROBE_LENGTH
        length = min(length, context_length(network.config) // 2)
        trained = sum(local_part(weight).nbytes for weight in network.model.parameters() if weight.requires_grad)
        self.room = PASS_SHARE * (free_memory(network.device) - OPTIMIZER_COPIES * trained) - HEAD_BYTES
        self.layers = max(len(network.layers), 1)
        self.input_bytes = network.config.hidden_size * network.dtype.itemsize  # a token, in a checkpointed layer

        # The bytes are taken to be linear in the tokens. These two points give the slope, and the value at 0 tokens.
        short = saved_bytes(network, length)
        long = saved_bytes(network, 2 * length)
        self.token_bytes = max(long - short, 1) / length / self.layers  # in each layer
        self.fixed_bytes = max(2 * short - long, 0) / self.layers  # at any length, such as a cast of the weights

    @property
    def overhead_tokens(self) -> int:
        """How many tokens take as much memory as a pass's fixed cost."""
        return int(self.fixed_bytes / self.token_bytes)

    def fitting_tokens(self, checkpointed: int) -> int:
        """Returns how many tokens fit in a pass. `checkpointed` is the number of checkpointed layers."""
        live = self.layers - checkpointed + BACKWARD_LAYERS
        bytes_a_token = live * self.token_bytes + checkpointed * self.input_bytes
        return max(int((self.room - live * self.fixed_bytes) / bytes_a_token), 1)

    def fewest_checkpoints(self, tokens: int) -> int:
        """Returns the fewest layers to checkpoint for `tokens` to fit, or all layers if no fewer will do."""
        for count in range(self.layers):
            if self.fitting_tokens(count) >= tokens:
                return count
        return self.layers


def recomputed(forward: Forward, *inputs: object, **options: object) -> object:
    """Runs `forward` with gradient checkpointing, if gradients are on."""
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    return checkpoint(functools.partial(forward, **options), *inputs, use_reentrant=False)


def rows_by_example(examples: Sequence[Example], outputs: Sequence[tuple[list[int], Tensor]]) -> list[Tensor]:
    """Splits the micro-batches' outputs into a tensor for each example, on the host. Each example has one answer.

    Each of `outputs` is a pair: the indices of a micro-batch's examples, and a tensor with a row for each answer token.
    """
    results: dict[int, Tensor] = {}
    for indices, rows in outputs:
        lengths = [len(examples[index].answers[0]) for index in indices]
        results |= zip(indices, rows.cpu().split(lengths), strict=True)
    return [results[index] for index in range(len(examples))]


class MemoryPlan:
    """Checkpoints only as many layers as a worthwhile pass needs, then fills the memory that is left."""

    def __init__(self, roles: Sequence[Role], longest: Example, options: TrainingOptions) -> None:
        """`longest` is the longest example that a pass must fit."""
        self.options = options
        self.checkpointed: dict[Network, int] = {}  # how many of each network's first layers are checkpointed
        self.first = roles[0].network
        saturating = GPU_SATURATING_TOKENS if is_gpu(self.first.device) else CPU_SATURATING_TOKENS
        fitting = []
        for role in roles:
            if role.network not in self.checkpointed:
                fitting.append(self.plan_for(role.activate(), longest, saturating))
        roles[0].activate()
        self.limit = options.micro_batch_tokens or min(fitting)  # the most tokens that fit in a pass
        self.budget = options.micro_batch_tokens or min(self.limit, saturating)  # the tokens to fill a pass to

    def plan_for(self, network: Network, longest: Example, saturating: int) -> int:
        """Checkpoints as many layers as the network needs, and returns how many tokens then fit in a pass.

        `saturating` is the number of tokens beyond which a longer pass is no faster.
        """
        # Past `rope_switch` tokens longrope changes its frequencies, so long and short sequences need separate passes.
        # Sharded processes can't have those, since each must make the same number of passes.
        if network.sharded and network.tokens([longest]) > network.rope_switch:
            raise UserError(
                f"--shard needs equal passes, which this model has only up to {network.rope_switch} tokens."
            )
        cost = PassCost(network)
        # A pass should hold enough tokens to outweigh its fixed cost, such as dequantizing experts.
        worthwhile = self.options.micro_batch_tokens or min(OVERHEAD_FACTOR * cost.overhead_tokens, saturating)
        needed = cost.fewest_checkpoints(max(network.tokens([longest]), worthwhile))
        count = {"on": cost.layers, "off": 0, "auto": needed}[self.options.gradient_checkpointing]
        self.checkpoint_layers(network, min(count, len(network.layers)))
        return cost.fitting_tokens(self.checkpointed[network])

    def checkpoint_layers(self, network: Network, count: int) -> None:
        """Has the first `count` layers recomputed in the backward pass.

        transformers' own switch needs training mode, and torch's `checkpoint_wrapper` renames the weights.
        """
        done = self.checkpointed.get(network, 0)
        for layer in network.layers[done:count]:
            replace_forward(layer, wrapped_forward(layer, recomputed))
        self.checkpointed[network] = max(count, done)

    def state(self) -> list[tuple[int, int]]:
        """Returns the token budget and the number of checkpointed layers, for each network."""
        return [(self.budget, count) for count in self.checkpointed.values()]

    def restore(self, state: list[tuple[int, int]]) -> None:
        """Restores the `state` of a resumed run, so that its passes, and hence its rounding, stay the same."""
        budgets, counts = zip(*state, strict=True)
        saved_budget = self.options.micro_batch_tokens or budgets[0]
        if saved_budget < self.budget:  # memory was short then, so the budget was also the limit
            self.limit = saved_budget
        self.budget = saved_budget
        if self.options.gradient_checkpointing == "auto":
            for network, count in zip(list(self.checkpointed), counts, strict=True):
                self.checkpoint_layers(network, count)

    def group(self, network: Network, examples: Sequence[Example]) -> list[list[int]]:
        """Packs the examples' indices into groups within the token budget. An example over budget goes alone."""
        groups: list[list[int]] = []
        longest_first = sorted(range(len(examples)), key=lambda index: -network.tokens([examples[index]]))
        for index in longest_first:
            for group in groups[-OPEN_GROUPS:]:
                if network.tokens([examples[member] for member in (*group, index)]) <= self.budget:
                    group.append(index)
                    break
            else:
                groups.append([index])
        # Prompts that begin alike become neighbours, so that a packed pass computes a shared prefix only once.
        return [sorted(group, key=lambda index: examples[index].prompt.tobytes()) for group in groups]

    def micro_batches(self, network: Network, examples: Sequence[Example]) -> Iterator[list[int]]:
        """Yields the examples' indices for each micro-batch.

        Sharded processes must make equally many passes, so a process with fewer micro-batches adds idle passes.
        """
        groups = self.group(network, examples)
        passes = max(gather([len(groups)])) if network.sharded else len(groups)
        yield from groups
        idle_passes = passes - len(groups)
        for _ in range(idle_passes):
            hidden = network.hidden_states([network.random_example(2, 1)])  # a 2-token prompt and a 1-token answer
            if hidden.requires_grad:
                (0 * hidden.sum()).backward()

    def sequence_batches(
        self, network: Network, examples: Sequence[Example]
    ) -> Iterator[tuple[list[int], list[Example]]]:
        """Splits one-answer examples into micro-batches, and yields each as (indices in `examples`, joined examples).

        Neighbours with the same prompt are joined into one example with several answers, as far as memory allows.
        """
        joined: list[Example] = []
        members: list[list[int]] = []  # for each joined example, the indices of its parts in `examples`
        for index, example in enumerate(examples):
            if joined and np.array_equal(example.prompt, joined[-1].prompt):
                longer = Example(example.prompt, joined[-1].answers + example.answers)
                if network.tokens([longer]) <= self.limit:
                    joined[-1] = longer
                    members[-1].append(index)
                    continue
            joined.append(example)
            members.append([index])
        for group in self.micro_batches(network, joined):
            indices = [index for place in group for index in members[place]]
            yield indices, [joined[place] for place in group]

    def per_token(
        self, role: Role, examples: Sequence[Example], compute: Callable[[list[Example]], Tensor]
    ) -> list[Tensor]:
        """Runs `compute` in micro-batches, and returns each example's rows. `compute` gives a row an answer token."""
        outputs = [(indices, compute(part)) for indices, part in self.sequence_batches(role.activate(), examples)]
        return rows_by_example(examples, outputs)

    def retrying(self, work: Callable[[], T]) -> T:
        """Runs `work`. Each time memory runs out, shortens the passes or checkpoints all layers, and tries again.

        `work` must not wait for other processes.
        """
        before = self.limit, self.budget
        while True:
            with contextlib.suppress(torch.OutOfMemoryError):
                return work()
            for network in self.checkpointed:
                network.forget_failed_pass()
            with_layers_left = [network for network, count in self.checkpointed.items() if count < len(network.layers)]
            cannot_shrink = self.budget <= SMALLEST_BUDGET and not with_layers_left
            if cannot_shrink or self.first.sharded:  # other shards are in the middle of a pass
                raise UserError(
                    f"out of memory with {self}. Lower --micro-batch-tokens or the length limits, use --quantize nf4, "
                    "or take a larger GPU. Other lengths or weights need a new --output."
                )
            if self.budget > SMALLEST_BUDGET:
                self.limit = self.budget = self.budget // 2
            else:
                for network in with_layers_left:
                    self.checkpoint_layers(network, len(network.layers))
                self.limit, self.budget = before  # one long sequence may have been all that didn't fit
            torch.cuda.empty_cache()
            print(f"Out of memory: trying again with {self}.", flush=True)

    def __str__(self) -> str:
        count = self.checkpointed[self.first]
        return f"{self.budget} tokens a pass, {count} of {len(self.first.layers)} layers recomputed to save memory"
