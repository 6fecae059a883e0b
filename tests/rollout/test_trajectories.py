"""Episodes of several turns: only sampled tokens are counted and trained on."""

import contextlib
import threading
from concurrent.futures import Future

import numpy as np
import pytest
import scripted
import stand_ins
import tiny
import torch
import transformers
from references import network_of, own_log_probs, plan, prompts_and_draws, role_of

import common
import train_grpo
import train_ppo

REPLY = np.array([7, 8, 9], np.int32)


class Replying:
    """Its replies differ in length, and some take a while."""

    watching = contextlib.nullcontext

    def respond(self, trajectory):
        turns = np.diff(trajectory.is_sampled.astype(int), prepend=0).clip(0).sum()
        reply = Future()
        tokens = None if turns == 4 else np.resize(REPLY, 1 + trajectory.ids[-1] % 7 * 3)
        threading.Timer(0.02 * (trajectory.ids[-1] % 3), reply.set_result, [tokens]).start()
        return reply


@pytest.fixture
def options(pairs):
    """A third of all tokens end a turn, and nearly every turn gets a reply."""
    base = tiny.save_model("base")
    transformers.GenerationConfig(eos_token_id=[2, *range(100, 200)]).save_pretrained(base)
    options = {"base": base, "data": pairs, "adapter": tiny.save_adapter(base, "lora"), "eval_fraction": 0}
    options |= {"environment": f"{scripted.__file__}:Parrot", "max_new_tokens": 64}
    return options | {"batch_size": 8, "max_steps": 1, "lr": 1e-3, "max_grad_norm": 1e9}


def played(kind, dtype="float32"):
    """Returns the rollouts, and how many tokens were computed for them."""
    base = tiny.save_model("base", kind)
    adapter = tiny.save_adapter(base, "lora", target_modules="all-linear")
    network, computed = network_of(base, adapter, dtype), []
    sampler = common.Sampler(role_of(network), plan(network), common.SamplingOptions(64, 1.0), range(100, 180))
    network.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    prompts, _ = prompts_and_draws(12)
    draws = torch.rand(12, 64, generator=torch.Generator().manual_seed(0))
    rollouts = [common.Rollout(prompt, own, Replying()) for prompt, own in zip(prompts, draws, strict=True)]
    sampler.play(role_of(network), rollouts)

    model = tiny.load(base, adapter, attn_implementation="eager")
    for prompt, ids, is_sampled, sampled in (rollout.trajectory for rollout in rollouts):
        expected = own_log_probs(model, [(prompt, [ids])])[is_sampled].detach()
        tiny.assert_close(sampled.log_probs, expected, 1e-4 if dtype == "float32" else 0.02)
    assert sum((~rollout.trajectory.is_sampled).sum() for rollout in rollouts) > 100
    return rollouts, sum(computed)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "qwen3_5_moe_text", "lfm2"])
def test_turns_are_sampled_from_the_model_and_no_token_is_computed_twice(kind):
    rollouts, computed = played(kind)
    if kind != "lfm2" and tiny.DEVICE.type == "cpu":  # one can't be packed, and a graph has idle rows
        assert computed < sum(len(rollout.context) for rollout in rollouts)


def test_few_places_and_short_strips_change_no_episode(monkeypatch):
    expected, _ = played("llama")
    monkeypatch.setattr(common, "LIKELY_LENGTH", 11)
    monkeypatch.setattr(common, "plan_cache", lambda _, __, tokens, ___: common.CacheSize(3, 3, tokens))
    rollouts, _ = played("llama")
    assert [each.context.tolist() for each in rollouts] == [each.context.tolist() for each in expected]


@pytest.mark.skipif(tiny.DEVICE.type == "cuda", reason="the other tests take these branches themselves")
@pytest.mark.parametrize(("kind", "dtype"), [("mistral", "float16"), ("qwen3_5_moe_text", "float32")])
def test_a_graph_goes_on_after_a_reply(kind, dtype, monkeypatch):
    monkeypatch.setattr(common, "SMALLEST_GRAPH", 2)
    with stand_ins.gpu(monkeypatch) as gpu:
        played(kind, dtype)
    assert gpu.calls["replay"] > 15


def test_the_gradients_are_plain_pefts_on_the_masked_sequences(options, monkeypatch):
    gradients = tiny.spy_on_gradients(monkeypatch)
    episodes = tiny.scene(train_grpo, **options).rollouts.latest
    tokens = sum(episode.trajectory.is_sampled.sum() for episode in episodes)
    assert tiny.column("turns")[0] > 2 and tiny.column("response_length") == [tokens / 8]

    model, rewards = tiny.trainable("base", "lora"), np.array([episode.reward for episode in episodes])
    advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
    for episode, advantage in zip(episodes, advantages, strict=True):
        prompt, ids, is_sampled, sampled = episode.trajectory
        assert "\n<|im_start|>user\nthe 1<|im_end|>" in tiny.tokenizer().decode(ids[~is_sampled])
        log_probs = own_log_probs(model, [(prompt, [ids])])[is_sampled]
        tiny.assert_close(sampled.log_probs, log_probs.detach())
        (-advantage * log_probs.sum() / tokens).backward()
    expected = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
    tiny.assert_close(gradients[0], expected, 1e-3)


@pytest.mark.parametrize("has_critic", [False, True])
def test_ppo_values_and_compares_only_sampled_tokens(options, has_critic):
    critic = tiny.save_adapter("base", "critic", tiny.CLASSIFIER, task_type="SEQ_CLS") if has_critic else None
    (line,) = tiny.train(train_ppo, value_adapter=critic, **options)
    assert line["kl"] == 0 and line["turns"] > 2
    assert line["sampler_gap"] < 1e-4 < line["value_loss"]


def test_an_episode_ends_where_a_reply_would_leave_the_context(options, monkeypatch):
    monkeypatch.setattr(common.TurnFormat, "between", lambda *_: np.full(500, 7, np.int32))
    episodes = tiny.scene(train_grpo, **options | {"max_new_tokens": 600}).rollouts.latest
    assert all(episode.trajectory.is_sampled.all() and not episode.ended for episode in episodes)
