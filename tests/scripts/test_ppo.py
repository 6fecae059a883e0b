"""train_ppo.py: the mathematics by hand, the roles against plain transformers, and whole runs."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from references import own_score, scores_of, tensor
from tiny import CLASSIFIER

import common
import train_ppo

REWARDS = f"{tiny.ROOT}/tests/helpers/rewards.py"


@pytest.fixture
def build(ppo):
    """The scene that some flags give, before its first step."""

    def build(**options):
        reward = {} if "reward_model" in options else {"reward_function": f"{REWARDS}:letter_a"}
        return tiny.scene(train_ppo, trained=False, **(ppo | reward | options))

    return build


def test_advantages_by_hand():
    # Errors: 1 + 0.5*2 - 1 = 1, 0 + 0.5*4 - 2 = 0, 2 - 4 = -2. Each advantage adds 0.25 of the next.
    advantages = train_ppo.estimate_advantages(tensor([1.0, 0, 2]), tensor([1.0, 2, 4]), 0.5, 0.5)
    assert advantages.tolist() == [0.875, -0.5, -2]


def test_clipped_losses_by_hand():
    losses, clipped = common.policy_loss(tensor([1.5, 0.5, 1.5, 0.5]).log(), tensor([2.0, 2, -2, -2]), 0.2, 0.2)
    assert losses.tolist() == pytest.approx([-2.4, -1, 3, 1.6])
    assert clipped.tolist() == [True, False, False, True]
    losses = train_ppo.value_loss(tensor([1.0, -1, 0.1]), torch.zeros(3), torch.ones(3), 0.2)
    assert losses.tolist() == pytest.approx([0.32, 2, 0.405])


def test_the_kl_controller_by_hand():
    adapted = [train_ppo.adapt_kl_coef(0.2, kl, 6, 100, 1000) for kl in (0, 6.6, 60)]
    assert adapted == pytest.approx([0.196, 0.202, 0.204])
    assert train_ppo.adapt_kl_coef(0.2, 0, 6, episodes=100, horizon=10) == pytest.approx(0.16)


def test_the_score_goes_on_the_last_token_with_baseline_and_eos_penalty(build):
    ppo = build(reward_baseline=1, gae_lambda=1).job.options[train_ppo.PpoOptions]
    zeros, kl, values = torch.zeros(2), tensor([2.0, 4]), tensor([0.5, 1])
    episodes = [tiny.episode([0.0, 0.0], 10.0, ended) for ended in (True, False)]
    targets = train_ppo.make_targets(episodes, [zeros] * 2, [kl] * 2, [values] * 2, 0.5, ppo)
    # Rewards: -1 and -2 + 10 - 1, less 1 without an EOS. Advantages: 5.5, 6, 4.5, 5, of mean 5.25 and variance 5/16.
    assert [target.returns.tolist() for target in targets] == [[6, 7], [5, 6]]
    expected = np.array([0.25, 0.75, -0.75, -0.25]) / math.sqrt(5 / 16)
    assert torch.cat([target.advantages for target in targets]).tolist() == pytest.approx(expected)
    assert build(raw=True).job.options[train_ppo.PpoOptions].missing_eos_penalty == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("policy", ["new", "adapter", "sft_adapter", "full_finetune"])
def test_the_first_step_is_on_policy_with_no_kl(ppo, sft, policy, dtype):
    base = tiny.save_model("base", attention_dropout=0.5)
    transformers.GenerationConfig(do_sample=True, top_k=1, repetition_penalty=5.0).save_pretrained(base)
    options = {"new": {}, "full_finetune": {policy: True}}.get(policy, {policy: sft, "allow_other_base": True})
    options |= {"base": base, "dtype": dtype, "top_p": 0.9, "ppo_epochs": 1, "mini_batch_size": 6, "lr": 1e-2}
    first, second = tiny.train(train_ppo, reward_function=f"{REWARDS}:noisy", **(ppo | options))
    assert first["kl"] == 0
    assert first["sampler_gap"] < (1e-4 if dtype == "float32" else 0.05)
    assert first["update_kl"] < 1e-8
    assert first["entropy"] > 3
    assert second["kl"] != 0


def test_every_stop_token_ends_a_response_and_is_trained_on(build):
    base = tiny.save_model("base")
    transformers.GenerationConfig(eos_token_id=list(range(100, 160))).save_pretrained(base)
    scene = build(base=base)
    stops = scene.rollouts.engine.stop_ids
    assert stops == {2, *range(100, 160)}
    episodes = scene.rollouts.collect(scene.policy, scene.job.items[:6], 1)
    assert any(episode.ended for episode in episodes)
    for episode, log_probs in zip(episodes, scene.rollouts.log_probs(scene.policy, episodes), strict=True):
        assert (episode.trajectory.ids[-1] in stops) == episode.ended
        assert len(log_probs) == len(episode.trajectory.ids)


@pytest.mark.parametrize("pad_is_eos", [False, True])
def test_a_decoder_reward_reads_the_last_token_of_its_own_template(build, pad_is_eos):
    reward = tiny.save_model("reward", auto=CLASSIFIER, seed=3, num_labels=1, pad_token_id=2 if pad_is_eos else 0)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }} said {{ m.content }}<|im_end|>{% endfor %}"
    tokenizer.save_pretrained(reward)
    responses = ["good dog", "", "a cat sat on the old red mat"]
    prompts, scores = scores_of(build(reward_model=reward), responses)
    model = tiny.load(reward, auto=CLASSIFIER, pad_token_id=None)
    texts = [f"user said {p}<|im_end|>assistant said {r}<|im_end|>" for p, r in zip(prompts, responses, strict=True)]
    assert scores == pytest.approx([own_score(model, tokenizer.encode(text)) for text in texts], abs=1e-4)


def test_a_rendered_prompt_gets_the_reward_of_its_messages(build, reward_adapter):
    prompts = ["the cat", "<|im_start|>user\nthe cat<|im_end|>\n<|im_start|>assistant\n"]
    files = [tiny.write_jsonl(f"{index}.jsonl", [{"prompt": prompt}]) for index, prompt in enumerate(prompts)]
    plain, rendered = (scores_of(build(reward_model=reward_adapter, data=file), ["good"])[1] for file in files)
    assert plain == rendered


def test_a_prompt_that_the_reward_template_refuses_is_found_before_training(ppo, capsys):
    reward, tokenizer = tiny.save_model("reward", auto=CLASSIFIER, num_labels=1), tiny.tokenizer()
    refusing = "{% if messages[0].content == 'dog' %}{{ raise_exception('no dogs') }}{% endif %}"
    tokenizer.chat_template = refusing + tokenizer.chat_template
    tokenizer.save_pretrained(reward)
    data = tiny.write_jsonl("prompts.jsonl", [{"prompt": "cat"}, {"prompt": "dog"}])
    assert "record 2" in tiny.refusal(train_ppo, capsys, reward_model=reward, **(ppo | {"data": data}))
    assert not Path("out").exists()


def save_encoder(path, auto=CLASSIFIER):
    sizes = {"vocab_size": tiny.VOCABULARY, "dim": 32, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}
    config = transformers.DistilBertConfig(
        **sizes, max_position_embeddings=30, initializer_range=0.3, id2label={0: "BAD", 1: "GOOD"}
    )
    auto.from_config(config).save_pretrained(path)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(path)
    return path


@pytest.mark.parametrize("as_adapter", [False, True])
def test_an_encoder_reward_gets_the_joined_text_and_keeps_its_end(build, as_adapter):
    base = save_encoder("encoder", transformers.AutoModel if as_adapter else CLASSIFIER)
    adapter = None
    if as_adapter:
        adapter = tiny.save_adapter(base, "lora", CLASSIFIER, task_type="SEQ_CLS", target_modules=["q_lin"])
    responses = [" good", " dog" * 25 + " sat", " cat"]
    trainer = build(reward_model=adapter or base, reward_label=None if as_adapter else "GOOD")
    prompts, scores = scores_of(trainer, responses)
    model = tiny.load(base, adapter, CLASSIFIER, **({"num_labels": 1} if as_adapter else {}))
    sequences = [tiny.tokenizer().encode(p + r) for p, r in zip(prompts, responses, strict=True)]
    assert len(sequences[1]) > 30
    assert scores == pytest.approx([own_score(model, ids[-30:], -1) for ids in sequences], abs=1e-4)


def test_roles_that_cannot_work_are_refused(ppo, base, sft, capsys):
    def refusal(**options):
        return tiny.refusal(train_ppo, capsys, **(ppo | options))

    encoder = save_encoder("encoder")
    assert "--reward-model or --reward-function" in refusal()
    assert "no classifier head" in refusal(reward_model=base)
    assert "no classifier head" in refusal(reward_model=sft)
    assert "BAD, GOOD" in refusal(reward_model=encoder)
    as_value = {"reward_model": encoder, "reward_label": 1, "value_model": encoder}
    assert "too short a context" in refusal(**as_value)
    assert "can't value single tokens" in refusal(max_prompt_length=20, **as_value)
    assert "defines no function" in refusal(reward_function=f"{REWARDS}:missing")
    assert "no room" in refusal(max_prompt_length=512)
    mislabelled = Path(tiny.save_model("mislabelled", num_labels=1), "config.json")
    mislabelled.write_text(mislabelled.read_text().replace("ForCausalLM", "ForSequenceClassification"))
    assert "lack score.weight" in refusal(reward_model="mislabelled")


def test_a_bad_reward_stops_the_run_and_leaves_the_checkpoint(ppo, capsys):
    options = ppo | {"max_steps": 4, "eval_fraction": 0}
    printed = tiny.refusal(train_ppo, capsys, reward_function=f"{REWARDS}:nan_at_third_call", **options)
    assert "the reward is nan for record" in printed
    assert "Response: " in printed
    assert len(tiny.train(train_ppo, reward_function=f"{REWARDS}:nan_at_third_call", **options)) == 4
    assert "resuming from out/checkpoint-2" in capsys.readouterr().out
    printed = tiny.refusal(train_ppo, capsys, reward_function=f"{REWARDS}:too_short", output="other", **options)
    assert "one number for each of 6 responses" in printed


def test_a_reward_function_gets_prompts_responses_and_records(ppo, capsys):
    data = tiny.write_jsonl("prompts.jsonl", [{"query": "the cat", "Answer": 7}, {"query": "the cat", "Answer": 7}])
    tiny.train(train_ppo, reward_function=f"{REWARDS}:logged", **(ppo | {"data": data, "max_steps": 1}))
    prompts, responses, records = json.loads(Path("calls-0.jsonl").read_text())
    assert (prompts, records) == (["the cat"] * 6, [{"query": "the cat", "Answer": 7}] * 6)
    assert len(set(responses)) == 6
    assert "a repeated prompt: 1 (record 2)" in capsys.readouterr().out


@pytest.mark.parametrize("options", [{"lr": 1e-2}, {"lr": 2e-3, "full_finetune": True}])
def test_it_learns(ppo, options):
    options = ppo | options | {"batch_size": 32, "mini_batch_size": 16, "max_steps": 12, "eval_fraction": 0.4}
    last = tiny.train(train_ppo, reward_function=f"{REWARDS}:letter_a", kl_coef=0.01, **options)[-1]
    assert last["eval_reward_gain"] > max(2 * last["eval_reward_gain_error"], 1)
    trained = tiny.load("out") if "full_finetune" in options else tiny.load(options["base"], "out")
    assert not torch.allclose(tiny.logits(trained), tiny.logits(tiny.load(options["base"])), atol=0.1)


def test_early_stop_ends_the_epochs(ppo):
    options = ppo | {"reward_function": f"{REWARDS}:noisy", "lr": 1e-2, "ppo_epochs": 4}
    assert tiny.train(train_ppo, **options)[0]["updates"] == 8
    assert tiny.train(train_ppo, early_stop_kl=1e-5, output="stopped", **options)[0]["updates"] == 1


@pytest.mark.parametrize("roles", ["adapter", "value_model", "full_finetune"])
def test_a_resumed_run_equals_an_uninterrupted_one(ppo, sft, reward_adapter, roles):
    options = {roles: {"adapter": sft, "value_model": reward_adapter, "full_finetune": True}[roles]}
    options |= ppo | {"max_steps": 4, "save_steps": 2, "adaptive_kl": True, "lr": 1e-3, "lr_schedule": "linear"}
    options |= {"reward_function": f"{REWARDS}:noisy"}
    tiny.train(train_ppo, **options)
    tiny.copy_checkpoint("out", 2, "resumed")
    tiny.train(train_ppo, output="resumed", **options)
    tiny.assert_same_run("resumed", "out")


@pytest.mark.parametrize("value", [None, "base", "classifier", "adapter"])
def test_a_later_run_starts_from_the_saved_value(ppo, build, base, reward_adapter, value):
    classifier = tiny.save_model("classifier", auto=CLASSIFIER, num_labels=1)
    source = {"base": base, "classifier": classifier, "adapter": reward_adapter}.get(value)
    first = tiny.scene(train_ppo, reward_function=f"{REWARDS}:noisy", value_model=source, lr=1e-2, **ppo)
    later = build(adapter="out", value_model="out/value", output="later")
    examples = [later.roles.policy.network.random_example(5, 4)]
    expected = first.roles.value.numbers(examples)
    tiny.assert_close(later.roles.value.numbers(examples), expected)
    if value:
        model = tiny.load(classifier if value == "classifier" else base, "out/value", CLASSIFIER, num_labels=1)
        assert own_score(model, examples[0].prompt.tolist()) == pytest.approx(expected[0].item(), abs=1e-4)
