"""The default learning rate, and the choice of float32."""

import math
import re
from pathlib import Path

import pytest
import tiny
import torch
from chats import encode
from references import own_log_probs

import common
import train_dpo
import train_grpo
import train_ppo
import train_reward
import train_sft

REWARDS = f"{tiny.ROOT}/tests/helpers/rewards.py"
LIMIT = common.StepLimit(nats=2, interval=4, growth=2)  # over 100 updates, a ceiling of 0.2


def peaks(slopes, signals=None, noise=0.0, usual=1.0, headroom=1):
    """The peak rate after each update, on a model that a rate moves by `slope` nats a unit."""
    size, found = common.StepSize(None, usual, LIMIT._replace(headroom=headroom), 100), []
    for slope, signal in zip(slopes, signals or [1] * len(slopes), strict=True):
        size.after_update(signal, lambda slope=slope: lambda rate: math.hypot(slope * rate, noise))
        found.append(size.now.peak)
    return found


@pytest.mark.parametrize("slope", [1, 30, 1000])
def test_the_rate_starts_low_and_settles_at_the_ceiling(slope):
    assert peaks([slope] * 4) == pytest.approx([0.1 / slope, 0.2 / slope, 0.2 / slope, 0.2 / slope], rel=0.01)


def test_the_rate_grows_slowly_and_never_above_its_highest():
    assert peaks([10] + [0] * 7, usual=0.07) == pytest.approx([0.01, 0.02, 0.02, *[0.04] * 4, 0.07], rel=0.01)
    assert peaks([10] + [0] * 15, usual=0.07, headroom=2)[-1] == pytest.approx(0.14)


def test_an_update_with_little_or_no_signal_never_raises_the_rate_and_may_lower_it():
    assert peaks([10, 1, 1, 40, 40], [1, 0, 0.01, 0.01, 0.01]) == pytest.approx(
        [0.01, 0.01, 0.01, 0.01, 0.005], rel=0.01
    )


@pytest.mark.parametrize("noise", [0.3, 3])
def test_rounding_far_above_the_ceiling_does_not_drag_the_rate_down(noise):
    assert peaks([10] * 60, noise=noise)[-1] == pytest.approx(0.02)


def test_one_token_that_moves_is_not_hidden_by_a_long_answer():
    before = [torch.zeros(1000), torch.zeros(3)]
    after = [torch.eye(1000)[5] * -4, torch.tensor([1.0, 3.0, 0.0])]
    assert common.nats_between(before, after) == pytest.approx(math.sqrt((16 + 9) / 2))


@pytest.mark.parametrize("sharpness", [1, 300])
def test_the_first_update_moves_a_mild_and_a_touchy_model_alike(sharpness):
    """Measured again with plain PEFT. With two pairs, the probe is all of the data."""
    model, records = tiny.load(base := tiny.save_model("base")), tiny.random_pairs(2)
    model.model.norm.weight.data *= sharpness
    model.save_pretrained(base)
    options = {"base": base, "data": tiny.write_jsonl("two.jsonl", records), "eval_fraction": 0, "warmup": 0}
    tiny.interrupted(train_dpo, 1, max_steps=400, **options)

    pairs = encode(records)
    lengths = [len(answer) for pair in pairs for answer in pair.answers]
    with torch.no_grad():
        changes = own_log_probs(tiny.load(base, "out/checkpoint-1"), pairs) - own_log_probs(tiny.load(base), pairs)
    moved = torch.stack([answer.abs().max() for answer in changes.split(lengths)]).square().mean().sqrt()
    ceiling = train_dpo.STEP_LIMIT.nats / math.sqrt(400)
    assert moved.item() == pytest.approx(ceiling / 2, rel=0.3)


def test_a_trial_leaves_the_update_that_adam_makes_at_the_logged_rate(base, pairs, monkeypatch):
    options = {"base": base, "data": pairs, "max_steps": 6, "eval_fraction": 0}
    rates = [line["lr"] for line in tiny.train(train_sft, **options)]
    assert len(set(rates)) == 6
    monkeypatch.setattr(common, "rate_factor", lambda step, *_: rates[step])
    tiny.train(train_sft, output="expected", lr=1, **options)
    tiny.assert_close(tiny.weights(), tiny.weights("expected"), 1e-3)


def test_a_trial_that_overflows_lowers_the_rate_and_leaves_the_weights_finite(base, pairs, monkeypatch):
    predict, calls = train_sft.token_predictions, []

    def overflowing(*inputs):
        calls.append(None)
        return [tokens * (math.nan if len(calls) == 2 else 1) for tokens in predict(*inputs)]

    monkeypatch.setattr(train_sft, "token_predictions", overflowing)
    assert all(0 < line["lr"] < 1 for line in tiny.train(train_sft, base=base, data=pairs, max_steps=2))
    assert all(weight.isfinite().all() for weight in tiny.weights().values())


def test_an_explicit_rate_is_obeyed_and_never_measured(ppo, monkeypatch):
    monkeypatch.delattr(common.StepSize, "allowed_rate")
    options = ppo | {"reward_function": f"{REWARDS}:letter_a", "max_steps": 4, "lr": 0.1, "lr_schedule": "constant"}
    assert [line["lr"] for line in tiny.train(train_ppo, **options)] == [0.1] * 4
    assert [line["lr"] for line in tiny.train(train_ppo, output="held", kl_budget=0.01, **options)][::3] == [
        0.1,
        pytest.approx(0.005),
    ]


@pytest.mark.parametrize("script", [train_sft, train_reward, train_dpo, train_ppo, train_grpo])
def test_a_run_with_a_measured_rate_resumes_exactly(base, pairs, script):
    options = {"base": base, "data": pairs, "max_steps": 5, "eval_fraction": 0.2, "eval_steps": 1}
    options["show_samples"] = None if script is train_reward else 0
    if script in (train_ppo, train_grpo):
        options |= {"reward_function": f"{REWARDS}:noisy", "max_new_tokens": 4, "batch_size": 8}
    tiny.train(script, output="expected", **options)
    tiny.interrupted(script, 2, **options)
    tiny.train(script, **options)
    tiny.assert_same_run("out", "expected")


def test_trials_take_under_a_twentieth_of_a_long_runs_tokens(base, pairs, monkeypatch):
    """A training pass counts twice, for its backward pass."""
    work, run = [], common.Network.run

    def counting(network, ids, *inputs, **options):
        work.append(ids.numel() * (1 + torch.is_grad_enabled()))
        return run(network, ids, *inputs, **options)

    monkeypatch.setattr(common.Network, "run", counting)
    options = {"base": base, "data": pairs, "max_steps": 100, "eval_fraction": 0}
    tiny.train(train_sft, output="fixed", lr=1e-3, **options)
    fixed = sum(work)
    tiny.train(train_sft, **options)
    assert 1 < (sum(work) - fixed) / fixed < 1.05


def test_ppo_learns_the_same_whatever_its_rewards_are_offset_by(ppo):
    Path("r.py").write_text(
        "def low(prompts, responses, records): return [len(text) / 10 for text in responses]\n"
        "def high(prompts, responses, records): return [50 + len(text) / 10 for text in responses]\n"
    )
    for name in ("low", "high"):
        tiny.train(train_ppo, reward_function=f"r.py:{name}", output=name, lr=1e-3, **ppo)
    assert tiny.column("value_loss", "high") == pytest.approx(tiny.column("value_loss", "low"), rel=1e-3)
    tiny.assert_close(tiny.weights("high"), tiny.weights("low"), 1e-2)


@pytest.mark.parametrize(("sft_weight", "expected"), [(1, [0, 0, 0.5]), (0, [0.25, 0.6, 1.35])])
def test_the_hold_loss_by_hand(sft_weight, expected):
    pairs = common.Pairs(None, torch.ones(3, 2), None, torch.full((3, 2), -10.0), None, None, None, None)
    pairs = pairs._replace(constants={"token_weight": 0.25})
    log_probs = torch.tensor([[-5.0, -40], [-12, -40], [-17, -40]])
    options = train_dpo.DpoOptions(beta=0.1, sft_weight=sft_weight)
    assert train_dpo.hold_loss(log_probs, pairs, options).tolist() == pytest.approx(expected)


def test_dpo_holds_up_chosen_answers_that_plain_dpo_lets_fall(base):
    """The rejected answer says the chosen one four times, so the cheapest margin takes their words down."""
    records = [pair | {"rejected": " ".join([pair["chosen"][0]["content"]] * 4)} for pair in tiny.random_pairs(8)]
    options = {"base": base, "data": tiny.write_jsonl("a.jsonl", records), "eval_fraction": 0, "max_steps": 12}
    held, plain = (
        tiny.train(train_dpo, output=name, lr=1e-2, hold_weight=weight, batch_size=8, beta=0.01, **options)
        for name, weight in (("held", None), ("plain", 0))
    )
    assert plain[-1]["chosen_reward"] < -0.1 < held[-1]["chosen_reward"]
    assert held[0]["loss"] == pytest.approx(math.log(2))
    assert "hold_loss" not in plain[-1]


def test_a_model_that_bf16_harms_is_trained_in_float32(pairs, monkeypatch, capsys):
    monkeypatch.setattr(common, "default_dtype", lambda _: "bfloat16")
    options = {"data": pairs, "dtype": None, "max_steps": 2}
    tiny.train(train_sft, base=tiny.save_model("sound"), output="first", lr=1e-3, max_steps=40, data=pairs, merge=True)
    tiny.train(train_sft, base="first/merged", output="second", **options)
    assert "float32" not in capsys.readouterr().out.partition("Merged")[2]

    # As in the small Pythias, every logit has a large part in common, beside which bf16 loses their differences.
    model = tiny.load("first/merged")
    model.lm_head.weight.data += 500 * torch.randn(64, generator=torch.Generator().manual_seed(0)).to(tiny.DEVICE)
    model.save_pretrained("first/merged")
    tiny.interrupted(train_sft, 1, base="first/merged", **options)
    assert "so the run takes --dtype float32" in capsys.readouterr().out
    tiny.train(train_sft, base="first/merged", **options)
    assert re.search(r"; float32\nresuming", capsys.readouterr().out)
    tiny.train(train_sft, base="first/merged", output="given", **(options | {"dtype": "bfloat16"}))
    assert "float32" not in capsys.readouterr().out
