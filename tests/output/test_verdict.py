"""Evaluations, the step that becomes the result, and the verdict."""

import math
import re
import statistics
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from chats import encode, hold_out, items_of, turn
from references import own_log_probs, own_margin

import common
import train_dpo
import train_grpo
import train_ppo
import train_reward
import train_sft


def flipped_pairs():
    pairs = [pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in tiny.random_pairs(8, seed=3)]
    return tiny.write_jsonl("held.jsonl", pairs)


def verdict(metric="loss", start=0.693, end=0.69, error=0.02, examples=50, trained=None, distance=5, **facts):
    """Of 8 steps at --lr 1e-4, in which the training metric goes from `start` to `trained`."""
    gain = common.Gain((end - start) * (-1 if metric == "loss" else 1), error, examples)
    last = facts.pop("last", end)
    held_out = common.HeldOut(start, end, last, error, examples, gain.is_clear_rise, gain.is_clear_fall)
    values = np.repeat(np.linspace(start, end if trained is None else trained, 4), 2)
    history = [{"step": step, metric: value} for step, value in enumerate(values, 1)]
    return str(common.Verdict(metric, history, facts.pop("result_step", 8), held_out, distance, 1e-4, **facts))


@pytest.mark.parametrize(
    ("facts", "headline", "advice"),
    [
        ({"end": 0.4}, "Learned", "examples."),
        ({"end": 0.4, "distance": 0.5}, "Learned", "examples."),
        ({"distance": 0.3}, "Barely moved", "--lr 0.0004 or --max-steps 32"),
        ({"distance": 0.3, "end": 0.66, "error": 0.001}, "Barely moved", "--lr 0.0004"),
        ({"distance": 0.3, "is_rate_measured": True}, "Barely moved", "with --max-steps 32"),
        ({}, "Moved and gained nothing", "--lr 2.5e-05"),
        ({"examples": 4, "end": 0.5, "error": 0.08}, "Moved, to unknown effect", "Too few examples are held out"),
        ({"examples": 2, "end": 0.5, "error": 0}, "Moved, to unknown effect", "Too few examples are held out"),
        ({"end": 0.693, "last": 0.71, "result_step": 0}, "The run did harm, or at best gained", "more or cleaner data"),
        ({"end": 1.5}, "The run did harm", "--lr 1e-05"),
        ({"end": 1.5, "trained": 0.1}, "The run did harm", "fewer --epochs"),
        ({"end": 0.5, "last": 0.9, "trained": 0.1, "result_step": 2}, "Learned", "It overfitted"),
        ({"end": 0.4, "damage": [common.Finding("it loops")]}, "Damaged", "--lr 2.5e-05"),
        ({"metric": "reward", "start": 0.8, "end": 0.9, "distance": 0.3}, "Learned", "to 0.900."),
        ({"metric": "reward", "start": 3.5, "end": 3.5}, "Moved and gained nothing", "--lr 2.5e-05"),
        ({"metric": "reward", "start": 3.5, "end": 1.3}, "The run did harm", "--lr 1e-05"),
        ({"metric": "reward", "start": 0, "end": 0.3, "error": 0.4, "trained": 1}, "Learned", "to 1.000."),
        ({"metric": "reward", "start": 0, "end": 0.01, "error": 0.1, "trained": 1}, "Moved and gained", "data"),
    ],
)
def test_the_verdict_and_its_advice(facts, headline, advice):
    text = verdict(**facts)
    assert text.startswith(headline)
    assert advice in text
    assert "--lr 0.0004" not in text or headline == "Barely moved"


@pytest.mark.parametrize(("examples", "result"), [(20, 8), (60, 0)])
def test_on_enough_examples_a_run_that_is_no_better_than_its_start_leaves_the_start(examples, result):
    candidates = common.Candidates({})
    candidates.add(8, common.Evaluation({}, [1.0, -1.1] * (examples // 2), [0.0] * examples), dict)
    assert candidates.result(8) == result


def test_a_paired_gain_by_hand():
    gain = common.Gain.between([1, 5, math.nan, 9], [2, 7, 3, 12])
    assert gain == pytest.approx((2, 1 / math.sqrt(3), 3))
    assert gain.is_clear_rise
    assert not common.Gain(2, 0.7, 3).is_clear
    assert common.Gain(2, 0.7, 30).is_clear


def test_the_distance_tells_a_rate_that_is_too_low_from_data_that_teaches_nothing(base, capsys):
    records = [pair | {"chosen": pair["chosen"][0]["content"][4:] + " a"} for pair in tiny.random_pairs(60)]
    records = [pair | {"rejected": pair["rejected"][0]["content"][3:] + " a"} for pair in records]
    options = {"base": base, "data": tiny.write_jsonl("noise.jsonl", records), "eval_fraction": 0.3, "max_steps": 6}
    for rate, headline in ((1e-6, "Barely moved"), (1e-3, "Moved and gained nothing")):
        tiny.train(train_dpo, lr=rate, output=str(rate), **options)
        assert f"\n{headline}: " in capsys.readouterr().out


def test_a_reward_model_that_scores_all_alike_after_large_steps_has_moved(base, pairs, monkeypatch, capsys):
    tiny.during_step(monkeypatch, 4, lambda run: run.optimizer.parameters["head.weight"].data.zero_())
    options = {"eval_fraction": 0.5, "max_steps": 4, "eval_steps": 4, "show_samples": None}
    monkeypatch.setattr(common, "rate_factor", lambda step, *_: 1 if step < 3 else 1e-9)
    tiny.train(train_reward, base=base, data=pairs, lr=0.1, **options)
    assert tiny.metrics()[-1]["eval_loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert "--lr 0.4" not in capsys.readouterr().out


def test_an_overfitted_runs_result_is_its_best_step(base, pairs, capsys):
    options = {"base": base, "data": pairs, "eval_fraction": 0.4, "epochs": 30, "lr": 1e-2, "merge": True}
    tiny.train(train_sft, output="expected", **options)
    best = min((line for line in tiny.metrics("expected") if "eval_loss" in line), key=lambda line: line["eval_loss"])
    assert "It overfitted" in (printed := capsys.readouterr().out)
    assert f"The result is step {best['step']}," in printed
    held_out = [item.example for item in hold_out(items_of(pairs, data_kind=common.DataKind.DEMONSTRATIONS), 0.4)[1]]
    for model in (tiny.load(base, "expected"), tiny.load("expected/merged")):
        assert -own_log_probs(model, held_out).mean().item() == pytest.approx(best["eval_loss"], rel=1e-3)

    tiny.interrupted(train_sft, 50, **options)
    tiny.train(train_sft, **options)
    tiny.assert_same_run("out", "expected")


def test_a_run_that_only_does_harm_leaves_the_model_as_it_started(base, pairs, sft, capsys):
    tiny.train(train_dpo, base=base, data=pairs, eval_data=flipped_pairs(), adapter=sft, max_steps=6, lr=2e-2)
    assert capsys.readouterr().out.splitlines()[-1].startswith("The run did harm")
    tiny.assert_close(tiny.logits(tiny.load(base, "out")), tiny.logits(tiny.load(base, sft)), 1e-6)
    assert not torch.equal(tiny.logits(tiny.load(base, "out/checkpoint-6")), tiny.logits(tiny.load(base, sft)))


def test_a_failure_in_the_closing_samples_leaves_the_result(base, pairs, monkeypatch):
    monkeypatch.setattr(common, "greedy_answers", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tiny.train(train_sft, base=base, data=pairs, max_steps=1, show_samples=1)
    tiny.assert_close(tiny.weights(), tiny.weights("out/checkpoint-1"), 0)


def test_a_continued_run_keeps_its_best(base, pairs):
    options = {"base": base, "data": pairs, "eval_fraction": 0.4, "lr": 1e-2, "eval_steps": 100}
    tiny.train(train_sft, max_steps=8, **options)
    first = {key: weight.clone() for key, weight in tiny.weights().items()}
    tiny.train(train_sft, max_steps=60, **options)
    tiny.assert_close(tiny.weights("out/best"), first, 0)
    tiny.assert_close(tiny.weights(), first, 0)


def test_a_reward_that_is_mended_in_another_file_never_makes_an_old_step_the_result(base, pairs, capsys):
    Path("r.py").write_text("def f(completions): return [float(open('offset').read())] * len(completions)")
    options = {"base": base, "data": pairs, "reward_function": "r.py:f", "eval_fraction": 0.3, "eval_steps": 1}
    options |= {"max_steps": 3, "max_new_tokens": 2, "batch_size": 8}
    Path("offset").write_text("10")
    tiny.interrupted(train_grpo, 2, **options)
    Path("offset").write_text("0")
    tiny.train(train_grpo, **options)
    assert "The reward function has changed" in capsys.readouterr().out
    assert "Results at step 3" in Path("out/README.md").read_text()
    assert Path("out/best-until-2/adapter_model.safetensors").exists()


def test_sampled_answers_that_loop_never_end_or_are_all_one():
    def findings(trained, taught=(), later=None):
        reference = common.Answers([np.array([10 + n, 2]) for n in range(8)], [2], [])
        damage = common.sample_damage(reference, common.Answers(trained, [2], []), taught, lambda: later or trained)
        return [finding.text for finding in damage]

    varied, short = [np.arange(3 + n, 51 + n) for n in range(8)], [np.array([20 + n, 2]) for n in range(8)]
    looping = np.tile(np.arange(3, 12), 5)
    assert findings([looping, *varied[1:]]) == []
    assert findings([looping] * 5 + varied[5:]) == ["5 of 8 sampled answers repeat themselves, against 0 before"]
    assert findings(short[:1] * 8, short) == ["it gives one answer to all 8 sampled prompts"]
    assert findings(short[:1] * 8, short[:1] * 8) == []
    assert findings(varied, short) == ["its answers no longer end: 0 of 8 do, against 8 before"]
    assert findings(varied, varied) == []
    assert findings(varied, short, later=[np.append(answer, 2) for answer in varied]) == []
    assert findings(short[:4] + varied[4:], short) == []


@pytest.mark.parametrize(
    ("late", "words"),
    [({"commonest_share": 0.99}, "99% of the late episodes are one"), ({"cut_off": 0.8}, "no longer")],
)
def test_episodes_that_become_one_or_never_end(late, words):
    early = {"commonest_share": 0.1, "cut_off": 0.1, "entropy": 1, "response_length": 9}
    assert common.rollout_damage([early] * 8) == []
    (finding,) = common.rollout_damage([early] * 4 + [early | late] * 4)
    assert words in finding.text


@pytest.mark.parametrize(("score", "warns"), [(1, False), (0, True)])
def test_equal_rewards_at_their_best_are_no_cause_for_a_warning(base, pairs, score, warns, capsys):
    Path("r.py").write_text(
        "def f(completions, trainer_state):\n"
        f"    return [{score} if trainer_state.global_step else n % 2 for n in range(len(completions))]"
    )
    options = {"max_steps": 2, "max_new_tokens": 2, "batch_size": 8, "eval_fraction": 0}
    tiny.train(train_grpo, base=base, data=pairs, reward_function="r.py:f", **options)
    assert ("Nothing can be learned" in capsys.readouterr().out) == warns


@pytest.mark.parametrize(
    "data_kind", [common.DataKind.DEMONSTRATIONS, common.DataKind.PAIRS, common.DataKind.SCORED, common.DataKind.TASKS]
)
def test_a_held_out_question_is_unseen_in_any_case_spacing_or_system_message(data_kind):
    records = [
        {"prompt": [turn("system", system), turn("user", form.format(number))], "chosen": f"{number}", "rejected": "B"}
        for number in range(10)
        for system, form in (("S", "Code {}?"), ("T", "code {}?"), ("U", " Code  {} ?\n"))
    ]
    _, held_out = hold_out(items_of(records, None, data_kind), 0.2)
    numbers = [re.search(r"\d", tiny.tokenizer().decode(item.example.prompt))[0] for item in held_out]
    assert sorted(map(numbers.count, set(numbers))) == [3, 3]


@pytest.mark.parametrize("questions", [["Go on"], ["Sum it up", "Translate it"]])
def test_where_only_the_system_messages_differ_they_are_held_out(base, questions, capsys):
    records = [
        {"system": f"You are number {number}.", "prompt": questions[number % len(questions)], "completion": "A"}
        for number in range(60)
    ]
    train_sft.main(tiny.flags(base=base, data=tiny.write_jsonl("a.jsonl", records), dry_run=True))
    assert "57 examples to train on, 3 held out" in capsys.readouterr().out


def test_figures_come_with_their_errors_a_few_times_a_run(base, pairs):
    held_out = tiny.write_jsonl("held.jsonl", tiny.random_pairs(5, seed=3))
    lines = tiny.train(train_dpo, base=base, data=pairs, eval_data=held_out, max_steps=20, lr=1e-4)
    assert [line["step"] for line in lines if "eval_loss" in line] == [5, 10, 15, 20]
    margins = [own_margin(tiny.load(base, "out"), tiny.load(base), [pair]) for pair in encode(held_out)]
    assert lines[-1]["eval_count"] == 5
    assert lines[-1]["eval_margin_error"] == pytest.approx(statistics.stdev(margins) / math.sqrt(5), rel=1e-2)
    assert lines[-1]["eval_drift"] == pytest.approx(10 * lines[-1]["eval_chosen_reward"], rel=1e-3)


def test_the_best_and_the_checkpoints_load_and_eval_only_repeats_their_figures(base, pairs, sft, capsys):
    options = {"base": base, "data": pairs, "eval_fraction": 0.4, "sft_adapter": sft}
    tiny.train(train_sft, max_steps=40, eval_steps=10, save_steps=10, keep_checkpoints=4, lr=1e-2, **options)
    printed, losses = capsys.readouterr().out, tiny.column("eval_loss")
    best = int(10 * np.argmin(losses)) + 10
    assert best < 40
    assert f"out/checkpoint-40, and the best, of step {best}, is out/best" in printed
    tiny.assert_close(tiny.logits(tiny.load(base, "out/best")), tiny.logits(tiny.load(base, f"out/checkpoint-{best}")))
    before = set(Path().rglob("*"))
    for adapter, loss in (("out/best", min(losses)), ("out/checkpoint-40", losses[3])):
        train_sft.main(tiny.flags(adapter=adapter, eval_only=True, output=None, show_samples=1, **options))
        assert f"held out: loss {tiny.column('eval_loss_start')[0]:.4f} -> {loss:.4f}" in capsys.readouterr().out
    train_dpo.main(["--base", base, "--adapter", "out", "--eval-only", "--prompt", "the cat"])
    reference, adapted = capsys.readouterr().out.removeprefix("Reference:").split("Adapter:")
    assert reference.strip() != adapted.strip()
    assert set(Path().rglob("*")) == before


def test_eval_only_measures_a_policy_against_the_base(ppo, capsys):
    options = ppo | {
        "reward_function": f"{tiny.ROOT}/tests/helpers/rewards.py:letter_a",
        "eval_fraction": 0.4,
        "show_samples": 1,
    }
    last = tiny.train(train_ppo, lr=1e-2, **options)[-1]
    assert "### Trained, reward " in Path("out/samples.md").read_text()
    capsys.readouterr()
    train_ppo.main(tiny.flags(adapter="out", eval_only=True, output=None, **options))
    assert f"reward {last['eval_reward_start']:.3f} -> {last['eval_reward']:.3f}" in capsys.readouterr().out


def test_an_evaluation_without_any_score_never_becomes_the_best():
    candidates = common.Candidates({})
    for step, score in enumerate([1.0, float("nan"), 0.5], 1):
        candidates.add(step, common.Evaluation({}, [score] * 4, [0.0] * 4), dict)
    assert candidates.best == 1
