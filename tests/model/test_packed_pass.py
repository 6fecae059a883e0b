"""The packed forward pass against each model's own forward, with stock PEFT layers."""

import gc
import re

import numpy as np
import pytest
import tiny
import torch
import transformers
from references import TARGETS, compare, network_of, plan, random_examples
from tiny import DEVICE
from torch.multiprocessing.reductions import StorageWeakRef

import common
from common import Example

UNPACKED = {"mamba", "lfm2"}


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_log_probabilities_and_gradients_equal_the_models_own(kind, capsys):
    base = tiny.save_model("base", kind)
    adapter = tiny.save_adapter(base, "lora", r=4, target_modules=TARGETS.get(kind, "all-linear"))
    network = network_of(base, adapter)
    assert network.path == ("rows" if kind in UNPACKED else "packed")
    assert capsys.readouterr().out.count("one sequence a row") == (kind in UNPACKED)
    compare(network, base, adapter, 1e-4, seed=0)
    plan(network, gradient_checkpointing="on")
    compare(network, base, adapter, 1e-4, seed=1)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt2"])
def test_half_precision_differs_by_rounding_only(kind):
    """On a GPU, this is the flash kernel."""
    base = tiny.save_model("base", kind)
    adapter = tiny.save_adapter(base, "lora", r=4, target_modules="all-linear")
    fine = DEVICE.type == "cuda" and kind != "gemma2"  # whose gradients overflow fp16 in its own forward too
    network = network_of(base, adapter, "float16" if fine else "bfloat16")
    assert network.path == "packed"
    assert {p.dtype for p in network.model.parameters() if p.requires_grad} == {torch.float32}
    compare(network, base, adapter, 0.01 if fine else 0.06)


def test_a_shared_beginning_is_in_a_row_once():
    examples = [Example(np.array([1, 2, 3]), (np.array([4, 5, 6]), np.array([4, 7, 8])))]
    row = common.Row([*examples, Example(np.array([1, 2, 9]), (np.array([4, 5]),))], DEVICE)
    assert row.ids.tolist() == [[1, 2, 3, 4, 5, 7, 9, 4]]
    assert row.positions.tolist() == [[0, 1, 2, 3, 4, 4, 2, 3]]
    assert row.predictors.tolist() == [2, 3, 4, 2, 3, 5, 6, 7]


@pytest.mark.parametrize(("window", "cap"), [(None, None), (300, 2.0)])
def test_attention_in_blocks_equals_the_formula(window, cap):
    torch.manual_seed(0)
    inputs = [torch.randn(1, *shape, 8, requires_grad=True) for shape in ((4, 600), (2, 1300), (2, 1300))]
    query, key, value = inputs
    scores = 0.5 * query @ key.repeat_interleave(2, 1).mT
    distance = torch.arange(700, 1300)[:, None] - torch.arange(1300)
    scores = (cap * (scores / cap).tanh() if cap else scores).where(
        (distance >= 0) & (distance < (window or 1300)), -1e9
    )
    expected = scores.softmax(-1) @ value.repeat_interleave(2, 1)
    actual = common.blockwise_attention(query, key, value, common.AttentionSpec(0.5, window, cap))
    tiny.assert_close(actual, expected)
    for pair in zip(*(torch.autograd.grad(side.square().sum(), inputs) for side in (actual, expected)), strict=True):
        tiny.assert_close(*pair)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_large_scores_keep_their_differences_in_half_precision(dtype):
    """As in Qwen2 and Pythia, whose queries and keys have a large bias."""
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, heads, 40, 8).to(dtype) for heads in (4, 2, 2))
    query[..., 0] = key[..., 0] = 400
    spec, mask = common.AttentionSpec(0.5), common.segment_mask(40, 0, None, dtype, key.device)
    expected = common.attention(query.double(), key.double(), value.double(), None, spec)
    with torch.autocast("cpu", dtype):
        tiny.assert_close(common.explicit_attention(query, key, value, mask, spec), expected, 0.02)
    tiny.assert_close(common.blockwise_attention(query, key, value, spec), expected, 0.04)


def test_only_the_last_mlp_skips_the_prompt(base, sft):
    network, tokens = network_of(base, sft), []
    for layer in network.layers:
        layer.mlp.up_proj.register_forward_hook(lambda _, inputs, __: tokens.append(inputs[0].shape[1]))
    network.score([Example(np.arange(10), (np.arange(20, 23), np.arange(30, 34)))])
    assert tokens == [15, 6]


def test_micro_batches_are_filled_and_ordered_by_prompt(base, sft):
    network = network_of(base, sft)
    examples = [Example(np.full(size - 1, token), (np.zeros(1),)) for size, token in ((7, 5), (6, 2), (4, 1), (3, 4))]
    assert plan(network, micro_batch_tokens=10).group(network, examples) == [[3, 0], [2, 1]]


def test_nf4_gradients_stay_right_after_a_pass_without_gradients(base, sft):
    network = network_of(base, sft, quantize="nf4")
    with torch.no_grad():
        network.score(random_examples(3))
    compare(network, base, sft, 1e-4, quantization_config=common.nf4_config(torch.float32))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head", "embed_tokens", "v_proj"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["v_proj"], "use_dora": True},
    ],
)
def test_adapters_beyond_plain_linear_layers(base, options):
    adapter = tiny.save_adapter(base, "lora", r=4, **options)
    compare(network_of(base, adapter), base, adapter, 1e-4)


def test_an_unknown_output_head_falls_back_to_the_models_own_logits(base, sft, monkeypatch):
    forward = transformers.LlamaForCausalLM.forward

    def sharpened(self, *args, **kwargs):
        output = forward(self, *args, **kwargs)
        output.logits = output.logits * 3
        return output

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", sharpened)
    network = network_of(base, sft)
    assert network.path == "own"
    compare(network, base, sft, 1e-4)


@pytest.mark.parametrize(("dtype", "leak"), [("float32", 0.03), ("bfloat16", 0.2)])
def test_a_leak_is_told_from_rounding_and_its_size_is_printed(base, sft, dtype, leak, monkeypatch, capsys):
    attend = common.Row.attend

    def leaking(row, query, key, value, spec):
        return attend(row, query, key, (1 - leak) * value + leak * value.roll(1, 2), spec)

    network = network_of(base, sft, dtype)
    assert network.path == "packed"
    monkeypatch.setattr(common.Row, "attend", leaking)
    assert network_of(base, sft, dtype).path == "rows"
    gap, noise = re.search(
        r"differ by (\S+) a token, where rounding explains (\S+)\.", capsys.readouterr().out
    ).groups()
    assert 3 * float(noise) < float(gap) < 0.2


def test_running_out_of_memory_in_the_check_is_not_taken_for_a_leak(base, sft, monkeypatch):
    def hungry(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(common.Row, "attend", hungry)
    with pytest.raises(common.UserError, match="no room for a pass"):
        network_of(base, sft)


def test_a_pass_that_ran_out_of_memory_between_two_projections_is_freed_before_the_next(base):
    network, activations = network_of(base, tiny.save_adapter(base, "lora", target_modules="all-linear")), []
    memory = plan(network)

    def fail_once(_, inputs):
        if not activations:
            activations.append(StorageWeakRef(inputs[0].untyped_storage()))
            raise torch.OutOfMemoryError

    def work():
        gc.collect()
        return activations[0].expired() if activations else network.score(network.probe)

    network.layers[1].mlp.gate_proj.register_forward_hook(lambda layer, inputs, _: fail_once(layer, inputs))
    assert memory.retrying(work) is True


def test_a_joined_operator_that_is_wrong_is_undone(base, sft, monkeypatch, capsys):
    monkeypatch.setattr(common.StackedLora, "add_to", lambda _, outputs, x: x)
    network = network_of(base, sft)
    assert "Going on without joined projections" in capsys.readouterr().out
    compare(network, base, sft, 1e-4)


def test_a_window_that_the_attention_is_not_told_about_prevents_packing():
    base = tiny.save_model("base", sliding_window=100)  # Llama's layers pass no window on
    assert network_of(base, tiny.save_adapter(base, "lora")).path == "rows"


def test_a_plan_that_memory_has_shortened_makes_the_same_passes_after_a_resume(base, sft):
    network = network_of(base, sft)
    shortened, resumed = plan(network), plan(network)
    shortened.limit = shortened.budget = 300
    resumed.restore(shortened.state())
    prompt, answers = network.random_example(10, 200, 200)
    examples = [common.Example(prompt, (answer,)) for answer in answers]
    assert [indices for indices, _ in resumed.sequence_batches(network, examples)] == [[0], [1]]


def test_an_adapter_with_an_orthogonal_start_gives_pefts_results(base):
    adapter = tiny.save_adapter(base, "lora", init_lora_weights="orthogonal", target_modules=["q_proj"])
    compare(network_of(base, adapter), base, adapter, 1e-4)


def test_checkpointing_starts_only_when_memory_asks_for_it(base, sft, monkeypatch):
    counts = []
    for spare in (2**30, 2**20):
        network = network_of(base, sft)
        monkeypatch.setattr(common, "free_memory", lambda _, spare=spare: (2**30 + spare) / 0.75)
        counts.append(plan(network, network.random_example(300, 100, 100)).checkpointed[network])
    assert counts == [0, 2]


def test_what_a_pass_keeps_at_any_length_does_not_crowd_out_its_tokens(base, sft, monkeypatch):
    """As dequantized experts would. Without checkpoints, they leave room for 24 tokens."""
    monkeypatch.setattr(common, "saved_bytes", lambda _, tokens: 2 * (400 + tokens) * 10**6)
    monkeypatch.setattr(common, "free_memory", lambda _: (2**30 + 1700 * 10**6) / 0.75)
    memory = plan(network := network_of(base, sft))
    assert (memory.checkpointed[network], memory.budget) == (2, 449)


def test_checkpointed_layers_keep_less(base, sft):
    network = network_of(base, sft)
    before = common.saved_bytes(network, 100)
    plan(network, gradient_checkpointing="on")
    assert common.saved_bytes(network, 100) < before / 4


def test_the_delta_rule_over_a_row_equals_each_sequences_recurrence():
    torch.manual_seed(0)
    prompt = np.arange(150)
    examples = [Example(prompt, (np.arange(70), np.arange(5, 9))), Example(prompt[:80], (np.arange(3), np.arange(1)))]
    row = common.Row(examples, torch.device("cpu"))
    tokens = row.ids.shape[1]
    inputs = [(torch.rand(tokens, *shape) - 0.3).requires_grad_() for shape in [(2, 8), (2, 8), (4, 6), (4,), (4,)]]
    query, key, value, decay, beta = inputs
    decay = -decay.abs()
    outputs, states = row.delta_rule_and_states(common.DeltaInputs(query, key, value, decay, beta), keep_states=True)

    query, key = (torch.nn.functional.normalize(x, dim=-1).repeat_interleave(2, 1)[..., None] for x in (query, key))
    actual, expected = [], []
    for places, last_state in zip(row.places, states, strict=True):
        state = torch.zeros(4, 8, 6)
        for at in places:
            state = state * decay[at, :, None, None].exp()
            state = state + key[at] * beta[at, :, None, None] * (value[at, :, None] - key[at].mT @ state)
            expected.append((query[at].mT @ state)[:, 0] / 8**0.5)
        actual += [outputs[places], last_state]
        expected.append(state)
    sides = [torch.cat([part.flatten() for part in side]) for side in (actual, expected)]
    tiny.assert_close(*sides)
    for pair in zip(*(torch.autograd.grad(s.square().sum(), inputs, retain_graph=True) for s in sides), strict=True):
        tiny.assert_close(*pair, 1e-3)
