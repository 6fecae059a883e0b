"""The one forward pass: from examples to hidden states and log-probabilities.

The probe is a few short examples, on which each faster path is compared with the model's own forward. The rope's switch
is the length past which longrope changes its frequencies. An example is a prompt with one or more answers.
"""

import contextlib
import enum
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from src.devices import is_gpu, to_device
from src.errors import UserError, blame, first_line
from src.model.adapters import Adapters
from src.model.checks import Yardstick, passes_check, probe_examples
from src.model.head import chunked_log_probs
from src.model.kernels import fuse_norms
from src.model.loading import devices_of, text_body
from src.model.packing import last_layer_forward, packed_delta_net
from src.model.projections import JoinedLoras, refresh_copies
from src.model.row import AttentionLayer, DeltaLayer, Kernels, Row
from src.model.sharding import shard
from src.options import ModelOptions
from src.patches import Patch, replace_forward, wrapped_forward
from src.sequences import Example, Tokens, sequences_of


class Scores(NamedTuple):
    """One entry for each answer token, in the order of the examples and their answers."""

    hidden: Tensor  # [tokens, width]: the state that predicts the token
    log_probs: Tensor  # [tokens]


class ForwardPath(enum.StrEnum):
    PACKED = "packed"  # all sequences side by side in one `Row`, without padding
    ROWS = "rows"  # one padded sequence per row
    OWN = "own"  # one sequence at a time, and the model computes its logits too


def rope_switch_of(config: Any) -> int:
    """The length past which longrope changes the frequencies for every token of a pass."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else sys.maxsize


class Network:
    """A language model with its adapters and its forward pass.

    `fastest_network` builds a Network, and sets `path` to a forward path that gives the model's own results.
    """

    def __init__(
        self, adapters: Adapters, options: ModelOptions, text: Tokens, shard_to: torch.device | None = None
    ) -> None:
        """The probe is cut from `text`. With `shard_to`, this process's device, the model is sharded by FSDP."""
        self.adapters = adapters
        self.model = adapters.model
        self.config = self.model.config.get_text_config()
        self.body = text_body(self.model)
        self.layers: list[Any] = [part for part in self.body.modules() if isinstance(part, GradientCheckpointingLayer)]
        self.own_attention: str = self.config._attn_implementation
        self.rope_switch = rope_switch_of(self.config)
        self.dtype: torch.dtype = getattr(torch, options.dtype)
        self.cuda_kernels = options.cuda_kernels and is_gpu(shard_to or self.device)
        self.sharded = shard_to is not None
        self.probe = probe_examples(text)

        self.path = ForwardPath.ROWS
        self.seen: list[AttentionLayer | DeltaLayer] = []  # the layers that a packed pass of the probe has run through
        self.kernels = Kernels()
        self.siblings: list[list[nn.Module]] = []  # groups of linear layers that read the same input
        self.joined: list[JoinedLoras] = []  # each computes a group of `siblings` together with their LoRAs
        self.patches = contextlib.ExitStack()  # these patches hold for as long as the network exists
        self.parked_from: torch.device | None = None  # the device from which `park` moved the model to the host

        self.prepare_layers()
        if shard_to is not None:
            shard(self.model, self.layers, shard_to, self.dtype)
        # Only in a full fine-tune are weights wider than `self.dtype`, the compute type.
        self.is_wide = next(self.model.get_input_embeddings().parameters()).dtype != self.dtype
        with self.checking(), torch.no_grad():
            # The model's own results on the probe, and how far rounding alone moves them.
            self.yardstick = Yardstick(self.own_results, self.model.get_input_embeddings(), self.dtype)

    # ---- Setting up

    def prepare_layers(self) -> None:
        """Patches the linear-attention layers and the last layer for packed rows, and fuses the norms on a GPU.

        Nothing attends to the last layer's output, so its MLP runs only on the tokens that predict an answer.
        """
        for module in self.model.modules():
            if type(module).__name__.endswith("GatedDeltaNet"):
                replace_forward(module, wrapped_forward(module, functools.partial(packed_delta_net, module)))
        runs_once = len(self.layers) == getattr(self.config, "num_hidden_layers", None)  # some models repeat layers
        if runs_once and hasattr(self.layers[-1], "mlp"):
            last = self.layers[-1]
            replace_forward(last, wrapped_forward(last, functools.partial(last_layer_forward, last.mlp)))
        if self.cuda_kernels:
            passes_check("fused norms", lambda: fuse_norms(self.model, self.dtype))

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Wraps a probe before training, and blames the model for any failure but running out of memory."""
        with blame(f"this kit can't train {self.config.model_type} models"):
            try:
                yield
            except torch.OutOfMemoryError as error:
                advice = "Use --quantize nf4, or take a larger GPU."
                raise UserError(f"the weights leave no room for a pass. {advice} {first_line(error)}") from error

    @property
    def has_head(self) -> bool:
        return self.model.get_output_embeddings() is not None

    @property
    def head_trains(self) -> bool:
        return any(weight.requires_grad for weight in self.model.get_output_embeddings().parameters())

    def own_results(self) -> Tensor:
        """Returns what faster paths must match on the probe: log-probabilities or, without a head, hidden states."""
        return self.own_scores(self.probe).log_probs if self.has_head else self.hidden_states(self.probe)

    # ---- What it is

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def is_on_one_device(self) -> bool:
        return not self.sharded and len(devices_of(self.model)) <= 1

    @property
    def attention_layers(self) -> list[AttentionLayer]:
        return [layer for layer in self.seen if isinstance(layer, AttentionLayer)]

    @property
    def delta_layers(self) -> list[DeltaLayer]:
        return [layer for layer in self.seen if isinstance(layer, DeltaLayer)]

    def random_example(self, prompt_length: int, *answer_lengths: int) -> Example:
        """Returns random tokens: a prompt, and an answer for each of `answer_lengths`."""
        generator = np.random.default_rng(prompt_length)
        prompt = generator.integers(self.config.vocab_size, size=prompt_length)
        return Example(prompt, tuple(generator.integers(self.config.vocab_size, size=n) for n in answer_lengths))

    def tokens(self, examples: Sequence[Example]) -> int:
        """At most how many positions a layer computes in a pass over these examples."""
        if self.path == ForwardPath.PACKED:
            return sum(len(prompt) + sum(map(len, answers)) for prompt, answers in examples)
        lengths = [len(prompt) + len(answer) for prompt, answer in sequences_of(examples)]
        return len(lengths) * max(lengths)

    # ---- Passes

    def park(self) -> None:
        """Moves the model to the host, until the next call of `activate`."""
        if self.is_on_one_device and not self.parked_from:
            self.parked_from = self.device
            self.model.cpu()

    def activate(self, adapters: tuple[str, ...]) -> None:
        if self.parked_from:
            self.model.to(self.parked_from)
            self.parked_from = None
        self.adapters.use(adapters)

    def cast_loras(self) -> None:
        """Selects the active LoRAs in `self.joined`, and refreshes the copies of their weights in the compute type.

        A pass reads the copies, so call this before any pass that must see the current weights.
        """
        active = self.adapters.active or ()
        refresh_copies([lora for joined in self.joined for lora in joined.select(active)])

    def forget_failed_pass(self) -> None:
        """Drops the siblings' outputs that a failed pass left unused. They would keep that pass's activations alive."""
        for joined in self.joined:
            joined.waiting.clear()

    def autocast(self) -> Patch:
        """Returns autocast to the compute type if the weights have a wider type, and else an empty context."""
        if not self.is_wide:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)  # the cache would hold every weight

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[Any]:
        """Yields the model with its original attention, which transformers' methods such as `generate` need."""
        self.cast_loras()
        self.model.set_attn_implementation(self.own_attention)
        try:
            with self.autocast():
                yield self.model
        finally:
            if self.path == ForwardPath.PACKED:
                self.model.set_attn_implementation("packed")

    def run(self, ids: Tensor, positions: Tensor | None = None, **options: object) -> Tensor:
        """The last hidden states, [rows, tokens, width]."""
        if positions is not None:
            options["position_ids"] = positions
        with self.autocast():
            return self.body(input_ids=ids, use_cache=False, **options).last_hidden_state.to(self.device)

    def packed_states(self, row: Row) -> Tensor:
        """Computes `hidden_states` over a packed row. The layers get the row, to keep its sequences apart."""
        return self.run(row.ids, row.positions, row=row).squeeze(0).index_select(0, row.predictors)

    def padded_states(self, examples: Sequence[Example]) -> Tensor:
        """Computes `hidden_states` with one sequence per row. Right padding needs no mask: no token sees it."""
        sequences = sequences_of(examples)
        length = max(len(prompt) + len(answer) - 1 for prompt, answer in sequences)
        rows, predictors = [], []
        for index, (prompt, answer) in enumerate(sequences):
            ids = np.concatenate([prompt, answer[:-1]])
            rows.append(np.pad(ids, (0, length - len(ids))))
            predictors.append(index * length + np.arange(len(prompt) - 1, len(ids)))
        hidden = self.run(to_device(rows, self.device).view(-1, length))
        return hidden.flatten(0, 1).index_select(0, to_device(predictors, self.device))

    def states_around_switch(self, examples: Sequence[Example], is_long: np.ndarray) -> Tensor:
        """Computes `hidden_states` in two passes, one for the sequences on each side of the rope's switch."""
        alone = [Example(prompt, (answer,)) for prompt, answer in sequences_of(examples)]
        sides = [self.hidden_states(list(itertools.compress(alone, side))) for side in (~is_long, is_long)]
        token_is_long = np.repeat(is_long, [len(example.answers[0]) for example in alone])
        short_first = token_is_long.argsort(kind="stable")  # the order of the tokens in `sides`
        original_order = short_first.argsort()  # the inverse permutation
        return torch.cat(sides).index_select(0, to_device([original_order], self.device))

    def hidden_states(self, examples: Sequence[Example]) -> Tensor:
        """The state that predicts each answer token, [tokens, width]."""
        lengths = np.array([len(prompt) + len(answer) - 1 for prompt, answer in sequences_of(examples)])
        is_long = lengths > self.rope_switch
        if is_long.any() and not is_long.all():
            return self.states_around_switch(examples, is_long)
        self.cast_loras()
        if self.path == ForwardPath.PACKED:
            return self.packed_states(Row(examples, self.device, self.kernels))
        return self.padded_states(examples)

    def targets(self, examples: Sequence[Example]) -> Tensor:
        return to_device([answer for _, answer in sequences_of(examples)], self.device)

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        """Applies the head, then any scale or cap that the model's own forward applies, and then the temperature."""
        with self.autocast():
            logits = self.model.get_output_embeddings()(hidden).to(hidden.device)
        multiplier = getattr(self.config, "logit_scale", None) or 1  # as in Cohere
        divisor = getattr(self.config, "logits_scaling", None) or 1  # as in Granite
        cap = getattr(self.config, "final_logit_softcapping", None)  # as in Gemma 2
        scale = multiplier / divisor
        if cap:
            return torch.tanh(logits.float() * (scale / cap)) * (cap / temperature)
        if scale == temperature:  # they cancel
            return logits
        return logits.float() * (scale / temperature)

    def log_probs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        logits_of = functools.partial(self.logits, temperature=temperature)
        return chunked_log_probs(logits_of, hidden, targets, self.config.vocab_size, trains=self.head_trains)

    def own_scores(self, examples: Sequence[Example], temperature: float = 1.0) -> Scores:
        """Scores through the model's own forward, a sequence at a time. The faster paths must equal this."""
        hidden, log_probs = [], []
        for prompt, answer in sequences_of(examples):
            ids = to_device([prompt, answer], self.device)
            with self.autocast(), head_inputs(self.model) as states:
                logits = self.model(input_ids=ids[None, :-1], use_cache=False).logits[0, -len(answer) :]
            hidden.append(states[-1][0, -len(answer) :].to(self.device))
            log_probs.append(-F.cross_entropy(logits.float() / temperature, ids[len(prompt) :], reduction="none"))
        return Scores(torch.cat(hidden), torch.cat(log_probs))

    def score(self, examples: Sequence[Example], temperature: float = 1.0, picked: np.ndarray | None = None) -> Scores:
        """Returns the states and log-probabilities of all answer tokens, or of those where `picked` is true."""
        kept = slice(None) if picked is None else to_device([np.flatnonzero(picked)], self.device)
        if self.path == ForwardPath.OWN:
            scores = self.own_scores(examples, temperature)
            return Scores(scores.hidden[kept], scores.log_probs[kept])
        hidden = self.hidden_states(examples)[kept]
        return Scores(hidden, self.log_probs(hidden, self.targets(examples)[kept], temperature))

    def score_sampled(self, examples: Sequence[Example], temperature: float) -> Scores:
        """Scores answers that this model has sampled, with the rotary frequencies that they were sampled with."""
        return self.score(self.as_sampled(examples), temperature)

    def as_sampled(self, examples: Sequence[Example]) -> list[Example]:
        """Cuts answers at the rope's switch, since earlier tokens were sampled with the short-context frequencies."""
        pieces = []
        for prompt, answers in examples:
            cut = self.rope_switch + 1 - len(prompt)  # the answer tokens whose context is at most `rope_switch` long
            crosses_switch = 0 < cut < max(map(len, answers))
            if not crosses_switch:
                pieces.append(Example(prompt, answers))
                continue
            for answer in answers:
                pieces.append(Example(prompt, (answer[:cut],)))
                if len(answer) > cut:
                    pieces.append(Example(np.concatenate([prompt, answer[:cut]]), (answer[cut:],)))
        return pieces


@contextlib.contextmanager
def head_inputs(model: Any) -> Iterator[list[Tensor]]:
    """Collects the states that reach the language head inside the block."""
    states: list[Tensor] = []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])):
        yield states
