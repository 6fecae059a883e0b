"""The decoding loop against each model's own forward."""

import numpy as np
import pytest
import tiny
import torch
from references import STOPS, TARGETS, network_of, own_log_probs, plan, prompts_and_draws, role_of, sampler_of

import common
from common import Example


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


def ids_of(responses):
    return [response.ids.tolist() for response in responses]


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3_5_moe_text", "lfm2"])
def test_few_places_short_strips_and_failures_of_memory_change_no_sample(kind, monkeypatch):
    base = tiny.save_model("base", kind)
    sample = sampler_of(network_of(base, tiny.save_adapter(base, "lora", target_modules="all-linear")))
    prompts, draws = prompts_and_draws(12)
    expected, decoder, sizes = sample(prompts, draws), common.Sampler.decoder, []

    def hungry(sampler, role, prompts, size):
        if size.responses > 3:
            raise torch.OutOfMemoryError
        sizes.append(size)
        return decoder(sampler, role, prompts, size)

    monkeypatch.setattr(common.Sampler, "decoder", hungry)
    monkeypatch.setattr(common, "LIKELY_LENGTH", 7)
    responses = sample(prompts, draws)
    assert [size.new_tokens for size in sizes] == [7, 7, 10]
    assert ids_of(responses) == ids_of(expected)
    tiny.assert_close(*(torch.cat([each.log_probs for each in side]) for side in (responses, expected)))


def test_a_waiting_episode_takes_the_place_of_one_that_has_ended(base, sft, monkeypatch):
    network, steps, step = network_of(base, sft), [], common.GroupDecoder.step
    sampler = common.Sampler(role_of(network), plan(network), common.SamplingOptions(24, 1.0), stop_ids=[])
    monkeypatch.setattr(common, "plan_cache", lambda *_: common.CacheSize(prompts=2, responses=2, new_tokens=9))
    monkeypatch.setattr(common.GroupDecoder, "step", lambda *inputs: steps.append(inputs[1].tolist()) or step(*inputs))
    prompts = [np.arange(5, 9)] * 2 + [np.arange(9, 12)] * 2
    sampler.sample(role_of(network), prompts, [torch.rand(length) for length in (6, 2, 3, 3)])
    assert steps == [[0, 1], [0, 2], [0, 2], [0, 3], [0, 3]]


def test_the_plan_counts_each_prompt_once_and_a_hybrids_recurrent_state(monkeypatch):
    base = tiny.save_model("base", "qwen3_5_moe_text")
    network = network_of(base, tiny.save_adapter(base, "lora", target_modules=["q_proj"]))
    token, state, logits = 2 * 2 * 16 * 4, 4 * 16 * 16 * 4, 32 * tiny.VOCABULARY
    needed = 2 * (200 * token + state) + 16 * (10 * token + state + logits)
    prompts = [np.arange(20, 220)] * 8 + [np.arange(30, 230)] * 8
    for free, fits in ((needed + 1, True), (needed - 1, False)):
        monkeypatch.setattr(common, "free_memory", lambda _, free=free: free / common.CACHE_SHARE)
        assert (common.plan_cache(network, prompts, 10, 100) == (2, 16, 10)) == fits
