"""train_grpo.py against TRL's trainers on the same rollouts, and the rewards that it shares with PPO."""

import json
import runpy
from pathlib import Path

import datasets
import numpy as np
import pytest
import tiny
import torch
import transformers
import trl

import common
import train_grpo

REWARDS = f"{tiny.ROOT}/tests/helpers/rewards.py"


@pytest.fixture
def grpo(base, pairs):
    return {
        "base": base,
        "data": pairs,
        "max_new_tokens": 8,
        "batch_size": 12,
        "samples_per_prompt": 4,
        "max_steps": 1,
        "eval_fraction": 0,
    }


CHOICES = {
    "default": ({}, {}),
    "unscaled sequences": (
        {"no_scale_rewards": True, "average": "sequences"},
        {"scale_rewards": "none", "loss_type": "grpo"},
    ),
    "masked": ({"mask_cut_off": True}, {"mask_truncated_completions": True}),
    "clipped with KL": (
        {"ppo_epochs": 2, "clip": 0.05, "clip_high": 0.1, "kl_coef": 0.5},
        {"num_iterations": 2, "epsilon": 0.05, "epsilon_high": 0.1, "beta": 0.5},
    ),
    "gspo": (
        {"loss": "gspo", "ppo_epochs": 2, "clip": 0.08, "clip_high": 0.1},
        {"importance_sampling_level": "sequence", "loss_type": "grpo", "num_iterations": 2}
        | {"epsilon": 0.08, "epsilon_high": 0.1},
    ),
    "gspo with KL": (
        {"loss": "gspo", "ppo_epochs": 2, "clip": 0.08, "clip_high": 0.1, "kl_coef": 0.5},
        {"importance_sampling_level": "sequence", "loss_type": "grpo", "num_iterations": 2}
        | {"epsilon": 0.08, "epsilon_high": 0.1, "beta": 0.5},
    ),
    "cispo": (
        {"loss": "cispo", "ppo_epochs": 2, "clip_high": 1.05},
        {"loss_type": "cispo", "num_iterations": 2, "epsilon_high": 1.05},
    ),
    "rloo": ({"advantage": "rloo", "ppo_epochs": 2}, {"num_iterations": 2, "beta": 0.0}),
}


@pytest.mark.parametrize("choice", CHOICES)
def test_losses_and_gradients_equal_trls(grpo, choice, monkeypatch):
    ours, theirs = CHOICES[choice]
    base, stops = tiny.save_model("base"), [2, *range(100, 130)]
    transformers.GenerationConfig(eos_token_id=stops).save_pretrained(base)
    adapter, gradients = tiny.save_adapter(base, "lora"), tiny.spy_on_gradients(monkeypatch)
    episodes, collect = [], common.Rollouts.collect
    monkeypatch.setattr(common.Rollouts, "collect", lambda *a, **k: episodes.extend(collect(*a, **k)) or episodes)
    options = {"base": base, "adapter": adapter, "lr": 2e-3, "micro_batch_tokens": 50, "max_grad_norm": 1e6}
    (line,) = tiny.train(train_grpo, reward_function=f"{REWARDS}:token_sum", **(grpo | options | ours))
    assert 0 < line["cut_off"] < 1
    assert any(np.isnan(episode.reward) for episode in episodes)

    kind, updates = "RLOO" if choice == "rloo" else "GRPO", theirs.get("num_iterations", 1)
    settings = tiny.trl_settings(updates) | {"per_device_train_batch_size": 12, "lr_scheduler_type": "constant"}
    del settings["train_sampling_strategy"]
    config = getattr(trl, f"{kind}Config")(
        **settings, **theirs, num_generations=4, shuffle_dataset=False, max_grad_norm=1e6
    )
    prompts = datasets.Dataset.from_list([{"prompt": e.sample.conversation.prompt} for e in episodes[::4]])
    reward = runpy.run_path(REWARDS)["token_sum"]
    trainer = getattr(trl, f"{kind}Trainer")(
        tiny.trainable(base, adapter), reward, args=config, train_dataset=prompts, processing_class=tiny.tokenizer()
    )
    responses = [episode.response.ids.tolist() for episode in episodes]
    trainer._generate_single_turn = lambda *_, **__: responses if kind == "RLOO" else (responses, None, None)
    assert line["policy_loss"] == pytest.approx(np.mean(tiny.trl_losses(trainer)), abs=2e-4)
    assert (line["clip_fraction"] > 0) == (updates > 1)
    for step in range(updates):
        tiny.assert_close(gradients[step], gradients[updates + step], 1e-3)


def test_a_prompt_is_computed_once_to_sample_and_once_to_train(grpo, monkeypatch):
    computed = []

    def count(run):
        embeddings = run.optimizer.memory.first.model.get_input_embeddings()
        embeddings.register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel() * (run.step == 0)))

    tiny.during_step(monkeypatch, 1, count)
    data = tiny.write_jsonl("a.jsonl", [{"prompt": "the cat " * 150}])
    (line,) = tiny.train(
        train_grpo, reward_function=f"{REWARDS}:noisy", **(grpo | {"data": data, "batch_size": 4, "lr": 1e-3})
    )
    assert 2 * 300 < sum(computed) < 2 * (320 + 4 * line["response_length"])


def test_equal_rewards_cost_no_pass_and_are_named(grpo, monkeypatch, capsys):
    monkeypatch.delattr(common.Optimizer, "accumulate")
    Path("flat.py").write_text("def f(completions, **_): return [0] * len(completions)")
    (line,) = tiny.train(train_grpo, reward_function="flat.py:f", **(grpo | {"max_new_tokens": 8192, "batch_size": 4}))
    assert line["equal_groups"] == 1
    assert "Nothing can be learned" in (printed := capsys.readouterr().out)
    assert "a reward that tells a prompt's responses apart" in printed


def test_probabilities_that_are_not_finite_stop_the_run(grpo, monkeypatch):
    tiny.during_step(monkeypatch, 1, lambda run: run.optimizer.memory.first.body.norm.weight.fill_(float("nan")))
    with pytest.raises(SystemExit, match="probabilities are not finite"):
        tiny.train(train_grpo, reward_function=f"{REWARDS}:noisy", **grpo)


def test_rewards_mix_with_weights_and_every_rollout_is_logged(grpo, reward_adapter):
    functions = [f"{REWARDS}:letter_a", f"{REWARDS}:token_sum"]
    options = {"reward_model": reward_adapter, "reward_adapter": reward_adapter, "reward_weights": [1, 2, 3, -1]}
    (line,) = tiny.train(train_grpo, reward_function=functions, **options, **grpo)
    rollouts = [json.loads(text) for text in Path("out/rollouts.jsonl").read_text().splitlines()]
    assert len(rollouts) == 12
    for rollout in rollouts:
        letters, tokens, model, adapter = rollout["rewards"].values()
        assert (letters, model) == (rollout["response"].count("a"), pytest.approx(adapter, abs=1e-4))
        assert rollout["reward"] == pytest.approx(letters + 2 * (tokens or 0) + 3 * model - adapter)
    assert line["reward_letter_a"] == pytest.approx(np.mean([rollout["rewards"]["letter_a"] for rollout in rollouts]))


@pytest.mark.parametrize("prompt", ["Q", [{"role": "user", "content": "Q"}]])
def test_a_dry_run_calls_a_function_as_trl_would(base, prompt, capsys):
    data = tiny.write_jsonl("a.jsonl", [{"prompt": prompt, "Answer": 7}])
    code = f"assert prompts[0] == {prompt!r} and type(completions[0]) is type(prompts[0]); return Answer"
    Path("mine.py").write_text(f"async def f(prompts, completions, Answer): {code}\ndef g(completions, answr): ...")
    train_grpo.main(["--base", base, "--data", data, "--dry-run", "--reward-function", "mine.py:f"])
    assert "gives a trial response 7.0" in capsys.readouterr().out
    assert "'answr'" in tiny.refusal(
        train_grpo, capsys, base=base, data=data, dry_run=True, reward_function="mine.py:g"
    )


@pytest.mark.parametrize(
    "parameters",
    [
        "completions, target=20, scale=1.0, **kwargs",
        "completions, target=20, scale=1.0",
        "prompts, completions, scale=1.0, **kwargs",
        "prompts, completions, records, **kwargs",
        "prompts, completions, rows=None",
        "*, completions",
    ],
)
def test_a_function_gets_the_responses_whatever_else_it_takes(base, parameters, capsys):
    data = tiny.write_jsonl("a.jsonl", [{"prompt": "Q", "context": ["one document", "another"]}])
    body = "scale = locals().get('scale', 1); return [len(text) * scale for text in completions]"
    Path("mine.py").write_text(f"def f({parameters}): {body}")
    flags = tiny.flags(base=base, data=data, columns="context=", dry_run=True, reward_function="mine.py:f")
    train_grpo.main(flags)
    assert f"gives a trial response {len('A trial response.')}.0" in capsys.readouterr().out


def test_rloo_has_the_kl_in_its_reward():
    def episode(reward, log_probs):
        return tiny.episode(log_probs, reward)

    own = train_grpo.GroupOptions(2, "rloo", scale_rewards=False, average="sums", kl_coef=0.5)
    episodes = [episode(3.0, [-1.0, -1.0]), episode(1.0, [-2.0])]
    reference = [torch.tensor([-2.0, -3.0]), torch.tensor([-2.0])]
    advantages = train_grpo.episode_advantages(episodes, reference, own)
    assert advantages.tolist() == [[0.5, -0.5]]  # 3 - 0.5 x 3, against 1
    samples = train_grpo.training_samples(episodes, advantages, reference, own)
    assert [(sample.targets.weights.sum(), sample.targets.reference_log_probs) for sample in samples] == [
        (0.5, None)
    ] * 2


def test_the_numeric_answer_check():
    check = runpy.run_path(tiny.ROOT / "examples/rewards.py")["numeric_answer"]
    responses = ["3 + 4 = 7.", "7, or 8", "<think>7</think>No idea", "$1,234.50", "It is -2", "5-2", "7"]
    assert check(responses, [7, 7, 7, "#### 1234.5", -2, 2, "seven"]) == [1, 0, 0, 1, 1, 1, None]


def test_it_learns_on_nf4(grpo):
    options = {"batch_size": 32, "max_steps": 24, "eval_fraction": 0.4, "lr": 5e-3, "quantize": "nf4"}
    last = tiny.train(train_grpo, reward_function=f"{REWARDS}:low_ids", **(grpo | options))[-1]
    assert last["eval_reward_gain"] > max(2 * last["eval_reward_gain_error"], 0.5)


def test_a_hybrid_models_groups_are_trained_as_they_were_sampled(grpo):
    options = {"base": tiny.save_model("base", "qwen3_5_moe_text"), "max_steps": 2, "lr": 5e-3}
    for line in tiny.train(train_grpo, reward_function=f"{REWARDS}:noisy", **(grpo | options)):
        assert line["sampler_gap"] < 1e-4 < line["grad_norm"]


FORMS = """
import asyncio, numpy
limit = asyncio.Semaphore(1)
async def one():
    async with limit:
        return await asyncio.sleep(0, 1.0)
async def judge(completions, **_):
    return await asyncio.gather(*(one() for _ in completions))
def ranks(prompts, completions, rows):
    assert all(len(set(group)) == 1 for group in numpy.reshape(prompts, (-1, 4))) and "chosen" in rows[0]
    return [index % 4 for index in range(len(prompts))]
"""


def test_functions_keep_their_event_loop_and_always_get_whole_groups(grpo):
    Path("mine.py").write_text(FORMS)
    options = {"reward_function": ["mine.py:judge", "mine.py:ranks"], "eval_fraction": 0.1, "show_samples": 1}
    (line,) = tiny.train(train_grpo, **(grpo | options))
    assert (line["reward"], line["eval_reward"], line["eval_count"]) == (2.5, 2.5, 3)


@pytest.mark.parametrize(("new_tokens", "prompt_tokens"), [(100, 412), (490, 256), (9000, 256)])
def test_long_responses_leave_a_prompt_half_the_context(pairs, new_tokens, prompt_tokens):
    flags = tiny.flags(base=tiny.save_model("base", max_position_embeddings=512), data=pairs, max_new_tokens=new_tokens)
    assert train_grpo.prepare(train_grpo.RECIPE.parse(flags)).options.data.max_prompt_length == prompt_tokens


def test_responses_that_are_nearly_all_cut_off_are_named(grpo, capsys):
    tiny.train(train_grpo, reward_function=f"{REWARDS}:noisy", **(grpo | {"max_new_tokens": 1}))
    assert "Nearly all responses (100%) are cut off" in capsys.readouterr().out
