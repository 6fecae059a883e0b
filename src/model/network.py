"""The one forward pass: from examples to hidden states and log-probabilities."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from src.devices import is_gpu, is_sharded, to_device
from src.errors import UserError, blame, say
from src.model.adapters import Adapters
from src.model.kernels import flash_agrees, fuse_norms, passes_check
from src.model.loading import text_body
from src.model.packing import Row, Seen, last_layer_forward, packed_attention, packed_mixer
from src.options import ModelOptions
from src.sequences import Example, sequences_of


class Scores(NamedTuple):
    """One entry for each answer token, in the order of the examples and their answers."""

    hidden: Tensor  # [tokens, width]: the state that predicts the token
    log_probs: Tensor  # [tokens]


class Network:
    """A language model with its adapters, and the fastest forward pass that gives the model's own results.

    `path` is "packed"; "rows", for one padded sequence a row; or "own", where the model computes its logits too.
    Nothing here changes after the constructor, but for which adapters are active.
    """

    def __init__(self, adapters: Adapters, options: ModelOptions, shard_to: torch.device | None = None) -> None:
        self.adapters, self.model, self.dtype = adapters, adapters.model, getattr(torch, options.dtype)
        self.config, self.body = self.model.config.get_text_config(), text_body(self.model)
        self.layers: list[Any] = [part for part in self.body.modules() if isinstance(part, GradientCheckpointingLayer)]
        self.own_attention = self.config._attn_implementation
        # Only in a full fine-tune are weights wider than the compute type.
        self.is_wide = next(self.model.get_input_embeddings().parameters()).dtype != self.dtype
        self.is_hybrid = "linear_attention" in (getattr(self.config, "layer_types", None) or [])
        rope = getattr(self.config, "rope_parameters", None) or {}
        # Past this length, longrope gives every token of a pass other frequencies.
        is_long = rope.get("rope_type") == "longrope"
        self.rope_switch: int = rope["original_max_position_embeddings"] if is_long else sys.maxsize
        self.cuda_kernels = options.cuda_kernels and is_gpu(shard_to or self.device)
        self.sharded = shard_to is not None
        self.prepare_layers()
        if shard_to is not None:
            self.shard(shard_to)
        self.path, self.flash = "rows", False
        with self.checking():
            seen = self.choose_path()
        # Numbers in one token's keys and values, over all layers.
        self.cache_width = sum(heads * size for layer in seen for heads, size in layer.shapes[1:])
        self.cache_width = self.cache_width or 2 * len(self.layers) * self.config.hidden_size
        check = functools.partial(flash_agrees, seen, self.probe(), self.dtype, self.device)
        self.flash = self.cuda_kernels and passes_check("flash attention", check)

    def prepare_layers(self) -> None:
        for module in self.model.modules():
            if type(module).__name__.endswith("GatedDeltaNet"):
                module.forward = functools.partial(packed_mixer, module, module.forward)
        runs_once = len(self.layers) == getattr(self.config, "num_hidden_layers", None)  # some models loop over theirs
        if runs_once and hasattr(last := self.layers[-1], "mlp"):
            last.forward = functools.partial(last_layer_forward, last.mlp, last.forward)
        if self.cuda_kernels:
            fuse_norms(self.model, self.dtype)

    def shard(self, device: torch.device) -> None:
        """Move the model from the host to the processes' devices, each layer split among them by FSDP2."""
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
        for layer in self.layers:
            fully_shard(layer, mesh=mesh)
        # The embeddings stay whole, since the head may share them and runs outside the model's forward.
        rest = {parameter for parameter in self.model.parameters() if not is_sharded(parameter)}
        for tensor in (*rest, *self.model.buffers()):
            tensor.data = tensor.data.to(device)
        fully_shard(self.body, mesh=mesh, ignored_params=rest)

    def checking(self) -> Any:
        """For a probe before training, in which any failure is one of the model's."""
        return blame(f"this kit can't train {self.config.model_type} models")

    def random_example(self, prompt_length: int, *answer_lengths: int) -> Example:
        generator = np.random.default_rng(prompt_length)
        prompt, *answers = (
            generator.integers(self.config.vocab_size, size=n) for n in (prompt_length, *answer_lengths)
        )
        return Example(prompt, tuple(answers))

    def probe(self) -> list[Example]:
        return [self.random_example(7, 5, 4), self.random_example(3, 3, 6)]

    @torch.no_grad()
    def choose_path(self) -> list[Seen]:
        """Compare the faster paths with the model's own forward. Returns the attention layers, if it packs."""
        probe, has_head = self.probe(), self.model.get_output_embeddings() is not None
        expected = self.own_scores(probe).log_probs if has_head else self.hidden_states(probe).float()
        tolerance = 0.2 if self.dtype != torch.float32 else 0.02 if is_gpu(self.device) else 1e-3

        def agrees(hidden: Tensor) -> bool:
            targets = to_device([answer for _, answer in sequences_of(probe)], self.device)
            actual = self.log_probs(hidden, targets) if has_head else hidden.float()
            return bool((actual - expected).abs().mean() < tolerance * (1 if has_head else expected.std()))

        transformers.AttentionInterface.register("packed", packed_attention)
        with contextlib.suppress(Exception):
            self.model.set_attn_implementation("packed")
            if agrees(self.packed_states(row := Row(probe, self.device))) and self.saw_every_layer(row):
                self.path = "packed"
                return [layer for layer in row.seen if layer]
        self.model.set_attn_implementation(self.own_attention)
        if has_head and self.sees_ahead():
            raise ValueError("their tokens see the ones that follow. Pass a causal language model.")
        if not agrees(self.hidden_states(probe)):
            self.path = "own"
            if self.sharded:
                raise UserError(
                    f"--shard needs equal passes in all processes, which {self.config.model_type} prevents."
                )
        say(f"Packing would change the results of {self.config.model_type}: running one sequence a row.")
        return []

    def sees_ahead(self) -> bool:
        prompt, answers = self.random_example(2, 6, 6)
        first, second = (self.own_scores([Example(prompt, (answer,))]).hidden[0].float() for answer in answers)
        return bool((first - second).norm() > (1e-3 if self.dtype == torch.float32 else 0.05) * first.norm())

    def saw_every_layer(self, row: Row) -> bool:
        """Whether tokens met only where the Row decided. A short probe can't see a small leak or a lost window."""
        window = getattr(self.config, "sliding_window", None)
        kinds = getattr(self.config, "layer_types", None)
        kinds = kinds or ["sliding_attention" if window else "full_attention"] * self.config.num_hidden_layers
        windows = [layer.spec.window if layer else "linear_attention" for layer in row.seen]
        return windows == [{"full_attention": None, "sliding_attention": window}.get(kind, kind) for kind in kinds]

    @property
    def device(self) -> torch.device:
        return self.model.device

    def autocast(self) -> Any:
        return torch.autocast(self.device.type, self.dtype) if self.is_wide else contextlib.nullcontext()

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[Any]:
        """The model as transformers' own methods need it."""
        self.model.set_attn_implementation(self.own_attention)
        try:
            with self.autocast():
                yield self.model
        finally:
            self.model.set_attn_implementation("packed" if self.path == "packed" else self.own_attention)

    def run(self, ids: Tensor, positions: Tensor | None = None, **options: Any) -> Tensor:
        """The last hidden states, [rows, tokens, width]."""
        options = {"use_cache": False} | options | ({} if positions is None else {"position_ids": positions})
        with self.autocast():
            return self.body(input_ids=ids, **options).last_hidden_state.to(self.device)

    def packed_states(self, row: Row) -> Tensor:
        return self.run(row.ids, row.positions, row=row).squeeze(0).index_select(0, row.predictors)

    def hidden_states(self, examples: Sequence[Example]) -> Tensor:
        """The state that predicts each answer token, [tokens, width]."""
        sequences = sequences_of(examples)
        is_long = np.array([len(prompt) + len(answer) - 1 > self.rope_switch for prompt, answer in sequences])
        if is_long.any() and not is_long.all():
            alone = [Example(prompt, (answer,)) for prompt, answer in sequences]
            sides = [self.hidden_states(list(itertools.compress(alone, side))) for side in (~is_long, is_long)]
            order = np.repeat(is_long, [len(answer) for _, answer in sequences]).argsort(kind="stable").argsort()
            return torch.cat(sides).index_select(0, to_device([order], self.device))
        if self.path == "packed":
            return self.packed_states(Row(examples, self.device, self.flash))
        length = max(len(prompt) + len(answer) - 1 for prompt, answer in sequences)
        # Padding on the right needs no mask: nothing before it can see it.
        rows = [np.pad(np.concatenate([p, a[:-1]]), (0, length - len(p) - len(a) + 1)) for p, a in sequences]
        places = [index * length + len(p) - 1 + np.arange(len(a)) for index, (p, a) in enumerate(sequences)]
        hidden = self.run(to_device(rows, self.device).view(-1, length))
        return hidden.flatten(0, 1).index_select(0, to_device(places, self.device))

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        with self.autocast():
            logits = self.model.get_output_embeddings()(hidden).to(hidden.device)
        scale = (getattr(self.config, "logit_scale", None) or 1) / (getattr(self.config, "logits_scaling", None) or 1)
        if cap := getattr(self.config, "final_logit_softcapping", None):
            return torch.tanh(logits.float() * (scale / cap)) * (cap / temperature)
        return logits if scale == temperature else logits.float() * (scale / temperature)

    def log_probs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """In chunks, and with no logits kept for the backward pass."""

        def of_chunk(states: Tensor, ids: Tensor) -> Tensor:
            log_probs = F.log_softmax(self.logits(states, temperature), -1, dtype=torch.float32)
            return log_probs.gather(1, ids[:, None]).squeeze(1)

        def with_gradient(states: Tensor, ids: Tensor) -> Tensor:
            # The head is frozen, so each token's gradient is known now, while its logits are at hand.
            logits = self.logits(detached := states.detach().requires_grad_(), temperature)
            everything = F.log_softmax(logits.detach(), -1, dtype=torch.float32)
            log_probs = everything.gather(1, ids[:, None])
            errors = everything.exp_().scatter_(1, ids[:, None], log_probs.expm1())  # probabilities less the target
            (slope,) = torch.autograd.grad(logits, detached, errors.to(logits.dtype))
            return log_probs.squeeze(1) - ((states - states.detach()).float() * slope).sum(-1)

        compute: Any = with_gradient if hidden.requires_grad else of_chunk
        if torch.is_grad_enabled() and any(p.requires_grad for p in self.model.get_output_embeddings().parameters()):
            compute = functools.partial(checkpoint, of_chunk, use_reentrant=False)
        size = max((2**23 if hidden.is_cpu else 2**26) // self.config.vocab_size // 32 * 32, 64)
        return torch.cat([compute(*chunk) for chunk in zip(hidden.split(size), targets.split(size), strict=True)])

    def own_scores(self, examples: Sequence[Example], temperature: float = 1.0) -> Scores:
        """Through the model's own forward, a sequence at a time: what the faster paths must equal."""
        hidden, log_probs = [], []
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0])):
            for prompt, answer in sequences_of(examples):
                ids = to_device([prompt, answer], self.device)
                with self.autocast():
                    logits = self.model(input_ids=ids[None, :-1], use_cache=False).logits[0, -len(answer) :]
                hidden[-1] = hidden[-1][0, -len(answer) :].to(self.device)
                log_probs.append(-F.cross_entropy(logits.float() / temperature, ids[len(prompt) :], reduction="none"))
        return Scores(torch.cat(hidden), torch.cat(log_probs))

    def score(self, examples: Sequence[Example], temperature: float = 1.0, picked: np.ndarray | None = None) -> Scores:
        """Of all answer tokens, or of those where `picked` is true."""
        places: Any = slice(None) if picked is None else to_device([np.flatnonzero(picked)], self.device)
        if self.path == "own":
            return Scores(*(part[places] for part in self.own_scores(examples, temperature)))
        hidden = self.hidden_states(examples)[places]
        targets = to_device([answer for example in examples for answer in example.answers], self.device)
        return Scores(hidden, self.log_probs(hidden, targets[places], temperature))

    def score_sampled(self, examples: Sequence[Example], temperature: float) -> Scores:
        """As the tokens were sampled: those before the rope's switch don't know that the answer goes past it."""
        pieces = []
        for prompt, answers in examples:
            cut = self.rope_switch + 1 - len(prompt)
            if not 0 < cut < max(map(len, answers)):
                pieces.append(Example(prompt, answers))
                continue
            for answer in answers:
                pieces.append(Example(prompt, (answer[:cut],)))
                if len(answer) > cut:
                    pieces.append(Example(np.concatenate([prompt, answer[:cut]]), (answer[cut:],)))
        return self.score(pieces, temperature)

    def tokens(self, examples: Sequence[Example]) -> int:
        """At most how many positions a layer computes in a pass over these examples."""
        if self.path == "packed" and self.is_hybrid:  # Row.mix pads
            lengths = [len(answer) for _, answer in sequences_of(examples)]
            return len(examples) * max(len(prompt) for prompt, _ in examples) + len(lengths) * max(lengths)
        if self.path == "packed":
            return sum(len(prompt) + sum(map(len, answers)) for prompt, answers in examples)
        lengths = [len(prompt) + len(answer) for prompt, answer in sequences_of(examples)]
        return len(lengths) * max(lengths)


class Role(NamedTuple):
    """A network with some of its adapters. With a head, it maps the state at a token to a number."""

    network: Network
    adapters: tuple[str, ...] = ()
    head: Any = None

    def activate(self) -> Network:
        self.network.adapters.use(self.adapters)
        return self.network

    def apply_head(self, hidden: Tensor) -> Tensor:
        return self.head(hidden.float()).squeeze(-1)

    def numbers(self, examples: Sequence[Example]) -> Tensor:
        return self.apply_head(self.activate().hidden_states(examples))

    def last_numbers(self, examples: Sequence[Example]) -> Tensor:
        """After each answer's last token. It is found by length: a search would stop early where pad is EOS."""
        longer = [Example(prompt, tuple(np.append(answer, 0) for answer in answers)) for prompt, answers in examples]
        ends = np.cumsum([len(answer) for _, answer in sequences_of(longer)]) - 1
        return self.apply_head(self.activate().hidden_states(longer)[to_device([ends], self.network.device)])


def make_head(network: Network, weight: Tensor | None, name: str, *, train: bool) -> nn.Linear:
    """A head without weights starts at zero."""
    width = getattr(network.config, "word_embed_proj_dim", network.config.hidden_size)  # OPT projects its output
    head = nn.Linear(width, 1, bias=False, device=network.device)
    if weight is not None and weight.shape != head.weight.shape:
        raise UserError(f"{name}: its head has the shape {list(weight.shape)}, not {list(head.weight.shape)}.")
    head.weight.data.copy_(torch.zeros(()) if weight is None else weight)
    return head.requires_grad_(train)
