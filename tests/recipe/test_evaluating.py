"""--eval-only, evaluation.jsonl and --chat."""

import io
import json
import re
import statistics
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from references import own_log_probs

import common
import train_distill
import train_dpo
import train_grpo
import train_ppo
import train_reward
import train_sft

LETTERS = f"{tiny.ROOT}/tests/helpers/rewards.py:letter_a"


def evaluate(script, **options):
    return script.main(tiny.flags(**{"eval_only": True, "output": None} | options))


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def greedy(model, turns, length):
    tokenizer = tiny.tokenizer()
    ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    output = model.generate(ids.to(tiny.DEVICE), max_new_tokens=length, do_sample=False)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


@torch.no_grad()
def own_loss(model, pair):
    tokenizer = tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode(pair["chosen"][0]["content"] + "<|im_end|>")
    return -own_log_probs(model, [(np.array(prompt), [np.array(answer)])]).mean().item()


@pytest.mark.parametrize("flag", ["data", "eval_data"])
def test_every_example_is_scored_and_answered(base, sft, flag, capsys):
    pairs = tiny.random_pairs(5)
    data = {flag: tiny.write_jsonl("test.jsonl", pairs)}
    outcome = evaluate(train_sft, base=base, adapter=sft, output="scores", show_samples=1, **data)
    assert "to train on" not in capsys.readouterr().out
    lines = lines_of("scores/evaluation.jsonl")
    assert outcome.metrics["eval_count"] == 5 and lines == outcome.examples
    for line, pair in zip(lines, pairs, strict=True):
        assert line["answers"] == [pair["chosen"][0]["content"]] and pair["prompt"][0]["content"] in line["prompt"]
        assert line["loss"] == pytest.approx(own_loss(tiny.load(base, sft), pair), rel=1e-4)
        assert line["loss_start"] == pytest.approx(own_loss(tiny.load(base), pair), rel=1e-4)
    assert lines[0]["response"] == greedy(tiny.load(base, sft), pairs[0]["prompt"], 256)


def test_a_model_without_an_adapter_is_scored_greedily(base, pairs):
    options = {"base": base, "data": pairs, "reward_function": LETTERS, "max_new_tokens": 9, "temperature": 0}
    outcome = evaluate(train_grpo, **options)
    responses = [greedy(tiny.load(base), pair["prompt"], 9) for pair in tiny.random_pairs(22)]
    assert [[each["response"] for each in line["episodes"]] for line in outcome.examples] == [[r] for r in responses]
    assert outcome.verdict.startswith(f"The reward is {statistics.mean(r.count('a') for r in responses):.3f} ±")


def test_several_models_give_one_table_with_paired_errors(base, pairs, sft, capsys):
    tiny.train(train_dpo, base=base, data=pairs, max_steps=2, lr=1e-2, merge=True)
    evaluate(train_dpo, base=base, data=pairs, adapter=["out", "out/merged"])
    header, adapter, merged = (row.split() for row in capsys.readouterr().out.splitlines()[-3:])
    assert (header[1], adapter[1:]) == ("likelihood_accuracy", merged[1:])

    outcome = evaluate(train_dpo, base=base, data=pairs, adapter=[sft, "out/checkpoint-2"])
    rows = [re.split(r"\s{3,}", row) for row in capsys.readouterr().out.splitlines()[-2:]]
    first, second = ([line["loss"] for line in outcome.examples if line["model"] == row[0]] for row in rows)
    differences = np.subtract(second, first)
    assert rows[1][1] == f"{np.mean(second):.4f}"
    assert rows[1][3] == f"{differences.mean():+.4f} ± {differences.std(ddof=1) / 22**0.5:.4f}"


def test_a_run_leaves_the_figures_of_its_result_and_no_evaluation_replaces_them(base, pairs, monkeypatch, capsys):
    monkeypatch.setattr(common.Candidates, "result", lambda candidates, _: candidates.best)
    flipped = [pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in tiny.random_pairs(8, seed=3)]
    options = {"base": base, "data": pairs, "eval_data": tiny.write_jsonl("held.jsonl", flipped)}
    outcome = train_reward.main(tiny.flags(max_steps=6, lr=1e-2, show_samples=None, **options))
    assert (outcome.folder, outcome.metrics["step"]) == (Path("out"), 0)
    assert [line["margin"] for line in lines_of("out/evaluation.jsonl")] == [0] * 8
    refused = tiny.refusal(train_reward, capsys, adapter="out", eval_only=True, show_samples=None, **options)
    assert "holds a run" in refused


def test_a_chat_keeps_its_turns_and_loads_once(base, sft, monkeypatch, capsys):
    loads, load = [], common.load_model
    monkeypatch.setattr(common, "load_model", lambda *inputs: loads.append(1) or load(*inputs))
    monkeypatch.setattr(common, "CHAT_ANSWER_TOKENS", 6)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"the cat\n\n{'dog ' * 600}\nred\n/new\nred\n"))
    train_sft.main(tiny.flags(base=base, adapter=sft, chat=True, output=None))
    model, cat, red = tiny.load(base, sft), common.message("user", "the cat"), common.message("user", "red")
    first = greedy(model, [cat], 6)
    answers = [first, greedy(model, [cat, common.message("assistant", first), red], 6), greedy(model, [red], 6)]
    printed = capsys.readouterr().out
    assert re.search(".*".join(f"> {re.escape(common.printable(answer))}\n" for answer in answers), printed, re.S)
    assert "doesn't fit the model's context" in printed and len(loads) == 1


@pytest.mark.parametrize("script", [train_sft, train_dpo, train_ppo, train_grpo, train_distill])
def test_a_chat_takes_a_whole_model_as_its_adapter(base, script, monkeypatch, capsys):
    other = tiny.save_model("other", seed=3)
    monkeypatch.setattr(common, "CHAT_ANSWER_TOKENS", 6)
    monkeypatch.setattr("sys.stdin", io.StringIO("the cat\n"))
    script.main(tiny.flags(base=base, adapter=other, chat=True, output=None))
    answer = greedy(tiny.load(other), [common.message("user", "the cat")], 6)
    assert f"> {common.printable(answer)}\n" in capsys.readouterr().out


def test_a_whole_models_default_teacher_is_the_base(base, pairs):
    options = {"base": base, "data": pairs, "teacher_prompt": "good", "max_new_tokens": 4}
    other = tiny.save_model("other", seed=3)
    by_default = evaluate(train_distill, adapter=other, **options).metrics["eval_kl"]
    of_base, of_itself = (
        evaluate(train_distill, **options | {"base": other, "teacher": teacher}).metrics["eval_kl"]
        for teacher in (base, other)
    )
    assert by_default == pytest.approx(of_base) != of_itself


def test_a_run_finishes_without_memory_for_its_closing_responses(base, pairs, monkeypatch):
    def hungry(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(common.Sampler, "sample", hungry)
    tiny.train(train_sft, base=base, data=pairs, max_steps=1, eval_fraction=0.1, show_samples=1)
    lines = lines_of("out/evaluation.jsonl")
    assert lines and all("loss" in line and "response" not in line for line in lines)
    assert Path("out/README.md").exists()


def test_the_samples_show_a_held_out_prompt_where_all_share_one_question(base):
    records = [{"system": f"dog {number}.", "prompt": "the cat", "completion": "good"} for number in range(40)]
    data = tiny.write_jsonl("a.jsonl", records)
    tiny.train(train_sft, base=base, data=data, max_steps=1, eval_fraction=0.1, show_samples=1)
    (shown,) = re.findall(r"dog \d+\.", Path("out/samples.md").read_text())
    assert shown in Path("out/evaluation.jsonl").read_text()


def test_what_a_reward_logs_reaches_the_metrics_and_the_rollouts(base, pairs):
    Path("mine.py").write_text(
        "import numpy\ndef f(completions, log_metric, log_extra, **_):\n"
        "    log_metric('parsed', 0.25), log_metric('parsed', 0.75), log_metric('step', 9)\n"
        "    log_extra('place', numpy.arange(len(completions)))\n"
        "    return list(range(len(completions)))"
    )
    options = {"base": base, "data": pairs, "max_new_tokens": 2, "max_steps": 1, "batch_size": 8}
    (line,) = tiny.train(train_grpo, reward_function="mine.py:f", **options)
    assert (line["parsed"], line["eval_parsed"], line["logged_step"], line["step"]) == (0.5, 0.5, 9, 1)
    assert [each["extra"] for each in lines_of("out/rollouts.jsonl")] == [{"place": place} for place in range(8)]


def test_lone_answers_are_never_counted_as_lost_comparisons(base, sft, capsys):
    records = [{"prompt": f"a {word}", "completion": word, "label": word != "c"} for word in ("b", "c", "d")]
    options = {"base": base, "data": tiny.write_jsonl("lone.jsonl", records), "loss": "kto", "show_samples": 0}
    metrics = evaluate(train_dpo, adapter=sft, **options).metrics
    assert "eval_accuracy" in metrics
    assert "eval_likelihood_accuracy" not in metrics
    assert "Pass --adapter" in tiny.refusal(train_dpo, capsys, eval_only=True, **options)
