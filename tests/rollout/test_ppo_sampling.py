"""The decoding loop against each model's own forward."""

import numpy as np
import pytest
import tiny
import torch
from references import STOPS, TARGETS, network_of, own_log_probs, prompts_and_draws, sampler_of

import common
from common import Example


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(common, "HEADROOM", 4)


@pytest.mark.parametrize(
    ("kind", "dtype", "quantize"),
    [(kind, "float32", "none") for kind in tiny.ARCHITECTURES]
    + [(kind, "float16", "none") for kind in ("mistral", "qwen3_moe")]
    + [("llama", "float32", "nf4"), ("llama", "float16", "nf4"), ("llama", "bfloat16", "nf4")]
    + [("llama", "bfloat16", "none")],
)
@torch.no_grad()
def test_sampled_log_probabilities_are_the_models_own(kind, dtype, quantize):
    base = tiny.save_model("base", kind)
    adapter = tiny.save_adapter(base, "lora", r=4, target_modules=TARGETS.get(kind, "all-linear"))
    network = network_of(base, adapter, dtype, quantize)
    prompts, draws = prompts_and_draws(80 if kind == "llama" else 12)
    responses = sampler_of(network, micro_batch_tokens=64)(prompts, draws)

    options = {"quantization_config": common.nf4_config(torch.float32)} if quantize == "nf4" else {}
    examples = [Example(prompt, (response.ids,)) for prompt, response in zip(prompts, responses, strict=True)]
    expected = own_log_probs(tiny.load(base, adapter, attn_implementation="eager", **options), examples)
    tolerance = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.05}[dtype]
    tiny.assert_close(torch.cat([response.log_probs for response in responses]), expected, tolerance)
    tiny.assert_close(network.score(examples).log_probs, expected, tolerance)  # sampling left the model as it was

    assert len({len(response.ids) for response in responses}) > 2
    for response in responses:
        assert STOPS.isdisjoint(response.ids[:-1])
        assert response.ids[-1] in STOPS or len(response.ids) == 24
    assert any(response.ids[-1] not in STOPS for response in responses), "EOS must not be forced"


@pytest.mark.skipif(tiny.DEVICE.type == "cuda", reason="a CUDA graph keeps its batch size for a while")
@torch.no_grad()
def test_an_ended_sequence_is_computed_no_further(base, sft):
    network, computed = network_of(base, sft), []
    sample = sampler_of(network)
    network.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    prompts, draws = prompts_and_draws(8)
    responses = sample(prompts, draws)
    beginnings = {tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))}
    assert sum(computed) == len(beginnings) + sum(len(response.ids) - 1 for response in responses)


@pytest.mark.parametrize(("top_p", "expected"), [(1.0, [0.1, 0.4, 0.2, 0.3]), (0.6, [0, 4 / 7, 0, 3 / 7])])
def test_tokens_follow_the_tempered_nucleus_but_are_scored_over_the_whole_vocabulary(top_p, expected):
    probabilities = torch.tensor([0.1, 0.4, 0.2, 0.3])
    logits = (0.5 * probabilities.log()).expand(1000, 4)
    tokens, log_probs, entropy = common.draw_tokens(logits, torch.arange(1000) / 1000, 0.5, top_p)
    assert (tokens.bincount(minlength=4) / 1000).tolist() == pytest.approx(expected, abs=0.002)
    assert torch.allclose(log_probs, probabilities[tokens].log())
    assert entropy[0].item() == pytest.approx(1.27985, abs=1e-4)


@torch.no_grad()
def test_running_out_of_memory_samples_the_same_in_smaller_batches(base, sft, monkeypatch):
    network, (prompts, draws), decode = network_of(base, sft), prompts_and_draws(8), common.Sampler.decode
    sample = sampler_of(network)
    expected = sample(prompts, draws)

    def hungry(sampler, role, prompts, *rest):
        if len(prompts) > 3:
            raise torch.OutOfMemoryError
        return decode(sampler, role, prompts, *rest)

    monkeypatch.setattr(common.Sampler, "decode", hungry)
    responses = sample(prompts, draws)
    assert [response.ids.tolist() for response in responses] == [response.ids.tolist() for response in expected]


def test_the_cache_holds_a_prompt_once_and_follows_the_live_tokens(base, sft, monkeypatch):
    sample, sizes, step = sampler_of(network_of(base, sft)), [], common.GroupDecoder.step

    def measured(decoder, tokens):
        step(decoder, tokens)
        sizes.append(decoder.cache.keys_and_values[0][0].shape[0] * decoder.cache.keys_and_values[0][0].shape[2])

    monkeypatch.setattr(common.GroupDecoder, "step", measured)
    draws = list(torch.rand(16, 8192, generator=torch.Generator().manual_seed(0)))
    responses = sample([np.arange(20, 220)] * 8 + [np.arange(30, 230)] * 8, draws)
    for made, size in enumerate(sizes, 1):
        alive = max(sum(len(response.ids) > made / 2 - 16 for response in responses[at : at + 8]) for at in (0, 8))
        assert size <= 2 * (200 + 16 + alive * (1.5 * made + 4))
    assert sizes[0] <= 2 * 240
