"""Episodes of several turns: only sampled tokens are counted and trained on."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from references import own_log_probs

import common
import train_grpo
import train_ppo

REPLY = np.array([7, 8, 9], np.int32)


class Replying:
    def respond(self, trajectory):
        return REPLY


@pytest.fixture
def options(pairs, monkeypatch):
    """A third of all tokens end a turn, and every turn gets a reply."""
    base = tiny.save_model("base")
    transformers.GenerationConfig(eos_token_id=list(range(100, 200))).save_pretrained(base)
    monkeypatch.setattr(common, "SingleTurn", Replying)
    options = {"base": base, "data": pairs, "adapter": tiny.save_adapter(base, "lora"), "eval_fraction": 0}
    options |= {"reward_function": f"{tiny.ROOT}/tests/helpers/rewards.py:noisy", "max_new_tokens": 8}
    return options | {"batch_size": 8, "max_steps": 1, "lr": 1e-3, "max_grad_norm": 1e9}


def test_the_gradients_are_plain_pefts_on_the_masked_sequences(options, monkeypatch):
    gradients = tiny.spy_on_gradients(monkeypatch)
    episodes = tiny.scene(train_grpo, **options).rollouts.latest
    assert max(len(episode.trajectory.ids) for episode in episodes) >= 8 + 2 * len(REPLY)
    assert tiny.column("response_length") == [8]

    model, rewards = tiny.trainable("base", "lora"), np.array([episode.reward for episode in episodes])
    advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
    for episode, advantage in zip(episodes, advantages, strict=True):
        prompt, ids, is_sampled, sampled = episode.trajectory
        assert ids[~is_sampled].tolist() == REPLY.tolist() * ((~is_sampled).sum() // len(REPLY))
        log_probs = own_log_probs(model, [(prompt, [ids])])[is_sampled]
        tiny.assert_close(sampled.log_probs, log_probs.detach())
        (-advantage * log_probs.sum() / 64).backward()
    expected = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
    tiny.assert_close(gradients[0], expected, 1e-3)


@pytest.mark.parametrize("has_critic", [False, True])
def test_ppo_values_and_compares_only_sampled_tokens(options, has_critic):
    critic = tiny.save_adapter("base", "critic", tiny.CLASSIFIER, task_type="SEQ_CLS") if has_critic else None
    (line,) = tiny.train(train_ppo, value_adapter=critic, **options)
    assert (line["kl"], line["response_length"]) == (0, 8)
    assert line["sampler_gap"] < 1e-4 < line["value_loss"]


def test_an_episode_ends_where_a_reply_would_leave_the_context(options, monkeypatch):
    monkeypatch.setattr(Replying, "respond", lambda *_: np.full(600, 7, np.int32))
    assert all(episode.trajectory.is_sampled.all() for episode in tiny.scene(train_grpo, **options).rollouts.latest)
