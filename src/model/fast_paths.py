"""Finding a network's fastest pass: each faster path is taken only if it gives the model's own results on the probe.

The probe is a few short examples, and `network.yardstick` holds the model's own results on them. A packed row holds
several sequences side by side, without padding.
"""

import contextlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from src.errors import UserError, say
from src.model.adapters import Adapters, is_plain_lora
from src.model.checks import Mismatch, failure_of, passes_check
from src.model.kernels import check_fla, check_flash
from src.model.network import ForwardPath, Network
from src.model.packing import packed_attention
from src.model.projections import JoinedLoras, find_siblings
from src.model.rotary import faster_rotation
from src.model.row import AttentionLayer, Kernels, Row
from src.options import ModelOptions
from src.patches import Patch
from src.sequences import Example, Tokens

LOOKAHEAD_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.05, torch.float16: 0.05}  # of a state's norm


def fastest_network(
    adapters: Adapters, options: ModelOptions, text: Tokens, shard_to: torch.device | None = None
) -> Network:
    """Builds a network and picks its fastest correct pass. Add all adapters first: later they can only be switched.

    The probe is cut from `text`. With `shard_to`, this process's device, the model is sharded by FSDP.
    """
    network = Network(adapters, options, text, shard_to)
    with network.checking(), torch.no_grad():
        choose_path(network)
        choose_kernels(network)
        # `stays_on_device` is False only on a TPU, whose compiler joins operators by itself.
        if options.stays_on_device and network.path != ForwardPath.OWN:
            join_operators(network)
    return network


def expected_windows(config: Any) -> list[int | str | None]:
    """For each layer, its attention window (None for full attention), or the layer's kind if it has no attention."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        return [window or None] * config.num_hidden_layers
    windows = {"full_attention": None, "sliding_attention": window}
    return [windows.get(kind, kind) for kind in kinds]


def check_states(network: Network, hidden: Tensor) -> None:
    """Raises Mismatch unless these hidden states of the probe give the model's own results."""
    results = network.log_probs(hidden, network.targets(network.probe)) if network.has_head else hidden
    network.yardstick.check(results)


def check_pass(network: Network) -> None:
    check_states(network, network.hidden_states(network.probe))


def check_packing(network: Network) -> None:
    """Switches to packed attention, and raises unless a packed row gives the model's own results."""
    transformers.AttentionInterface.register("packed", packed_attention)
    network.model.set_attn_implementation("packed")
    row = Row(network.probe, network.device)
    hidden = network.packed_states(row)
    # `row.seen` lists the layers whose attention `row` has computed. Any other layer may mix the row's sequences.
    # The short probe's results may not reveal such a layer, or a wrong window, so the list must also match the config.
    windows = [layer.spec.window if isinstance(layer, AttentionLayer) else "linear_attention" for layer in row.seen]
    if windows != expected_windows(network.config):
        raise Mismatch("some of its layers mix tokens in a way of their own.")
    check_states(network, hidden)
    network.seen = row.seen


def choose_path(network: Network) -> None:
    """Sets `network.path` to the first correct path among a packed row, padded rows and the model's own forward."""
    packing_failure = failure_of(lambda: check_packing(network))
    if not packing_failure:
        network.path = ForwardPath.PACKED
        return
    kind = network.config.model_type
    network.model.set_attn_implementation(network.own_attention)
    if network.has_head and sees_ahead(network):
        # `network.checking` puts "this kit can't train ... models" before this message.
        raise ValueError("their tokens see the ones that follow. Pass a causal language model.")
    network.path = ForwardPath.ROWS
    if failure_of(lambda: check_pass(network)):
        network.path = ForwardPath.OWN
        if network.sharded:
            raise UserError(f"--shard needs equal passes in all processes, which {kind} prevents.")
    say(f"Running one sequence a row, which is slower, since {kind} can't be packed: {packing_failure}")


def sees_ahead(network: Network) -> bool:
    """Whether the state before an answer depends on that answer, as it does in a model that is not causal."""
    prompt, answers = network.random_example(2, 6, 6)  # a prompt of 2 tokens, and two answers of 6
    first, second = (network.own_scores([Example(prompt, (answer,))]).hidden[0].float() for answer in answers)
    return bool((first - second).norm() > LOOKAHEAD_TOLERANCES[network.dtype] * first.norm())


def choose_kernels(network: Network) -> None:
    """Turns on those GPU kernels that pass their checks."""
    if not network.cuda_kernels:
        return
    on_probe = (network.probe, network.dtype, network.device)
    flash = passes_check("flash attention", lambda: check_flash(network.attention_layers, *on_probe))
    fla = False
    if network.delta_layers and importlib.util.find_spec("fla"):
        fla = passes_check("flash-linear-attention", lambda: check_fla(network.delta_layers[0], *on_probe))
    elif network.delta_layers:
        say("This model's linear attention may be faster after `pip install flash-linear-attention tilelang`.")
    network.kernels = Kernels(flash, fla)


def join_operators(network: Network) -> None:
    """Joins the LoRAs of siblings (linear layers that share an input), and swaps in our rotary embedding.

    Both changes save operators. They are undone if the probe's results change. `network.siblings` is kept for
    decoding, which joins the siblings' base weights too.
    """
    network.siblings = find_siblings(network.layers, lambda: network.hidden_states(network.probe[:1]))
    patches: list[Patch] = [faster_rotation(network.layers)]
    # Two things keep LoRAs from being joined. FSDP gathers a LoRA's weights only while its layer runs, and dropout
    # gives each LoRA a different input.
    if not network.sharded and not network.adapters.dropout:
        with_loras = (list(filter(is_plain_lora, siblings)) for siblings in network.siblings)
        network.joined = [JoinedLoras(siblings, network.dtype) for siblings in with_loras if siblings]
        patches += [joined.patch() for joined in network.joined]
    if not try_patches(network, "joined projections and rotations", patches):
        network.siblings = []
        network.joined = []


def try_patches(network: Network, name: str, patches: Sequence[Patch]) -> bool:
    """Applies the patches, and keeps them only if the probe's results stay the same.

    Returns whether the patches were kept.
    """
    with contextlib.ExitStack() as trial:
        for patch in patches:
            trial.enter_context(patch)
        has_passed = passes_check(name, lambda: check_pass(network))
        if has_passed:
            network.patches.enter_context(trial.pop_all())
    return has_passed
