"""train_dpo.py from its flags to its output, against TRL and plain PEFT."""

import json
import math
import re
from pathlib import Path

import datasets
import pytest
import tiny
import torch
import transformers
import trl

import common
import train_dpo

LOSSES = {
    "sigmoid": ({}, {}),
    "ipo": ({"loss": "ipo"}, {"loss_type": ["ipo"]}),
    "hinge": ({"loss": "hinge", "beta": 2}, {"loss_type": ["hinge"], "beta": 2}),
    "robust": ({"loss": "robust", "label_smoothing": 0.2}, {"loss_type": ["robust"], "label_smoothing": 0.2}),
    "apo_zero": ({"loss": "apo_zero"}, {"loss_type": ["apo_zero"]}),
    "sft": ({"sft_weight": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]}),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_losses_and_gradients_equal_trls(base, sft, loss, monkeypatch):
    steps = 20 if loss == "sigmoid" else 3
    ours, theirs = LOSSES[loss]
    ours = {"hold_weight": 0} | ours
    records = tiny.random_pairs(4 * steps)
    gradients = tiny.spy_on_gradients(monkeypatch)
    data = tiny.write_jsonl("pairs.jsonl", records)
    tiny.train(
        train_dpo, base=base, data=data, adapter=sft, eval_fraction=0, lr=2e-3, warmup=0, micro_batch_tokens=90, **ours
    )

    trainer = trl.DPOTrainer(
        tiny.trainable(base, sft),
        args=trl.DPOConfig(**tiny.trl_settings(steps), **theirs),
        train_dataset=datasets.Dataset.from_list(tiny.in_our_order(records)),
        processing_class=tiny.tokenizer(),
    )
    expected = tiny.trl_losses(trainer)
    assert tiny.column("loss") == pytest.approx(expected, rel=1e-4, abs=1e-4)
    assert abs(expected[-1] - expected[0]) > 0.003
    assert len(gradients) == 2 * steps
    for step in range(3):
        tiny.assert_close(gradients[step], gradients[steps + step])


def test_the_default_has_the_gradients_of_trls_dpo_with_sft_and_the_plain_loss(base, sft, monkeypatch):
    records = tiny.random_pairs(4)
    gradients = tiny.spy_on_gradients(monkeypatch)
    data = tiny.write_jsonl("pairs.jsonl", records)
    (line,) = tiny.train(train_dpo, base=base, data=data, adapter=sft, eval_fraction=0, lr=2e-3, micro_batch_tokens=90)

    trainer = trl.DPOTrainer(
        tiny.trainable(base, sft),
        args=trl.DPOConfig(**tiny.trl_settings(1), loss_type=["sigmoid", "sft"], loss_weights=[1.0, 0.2]),
        train_dataset=datasets.Dataset.from_list(tiny.in_our_order(records)),
        processing_class=tiny.tokenizer(),
    )
    assert [line["loss"] + line["hold_loss"]] == pytest.approx(tiny.trl_losses(trainer), rel=1e-4)
    assert line["loss"] == pytest.approx(math.log(2))
    tiny.assert_close(*gradients)


@pytest.mark.parametrize("start", [None, "adapter", "sft_adapter"])
@pytest.mark.parametrize(("dtype", "quantize"), [("float32", "none"), ("bfloat16", "nf4"), ("float16", "none")])
def test_the_first_loss_is_ln_2_and_training_lowers_it(base, pairs, sft, start, dtype, quantize):
    options = {start: sft} if start else {}
    lines = tiny.train(train_dpo, base=base, data=pairs, lr=5e-3, dtype=dtype, quantize=quantize, **options)
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert lines[-1]["eval_loss"] < math.log(2) - 0.01
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5]


STARTS = {
    "other ranks and targets": {"r": 3, "use_rslora": True, "target_modules": r".*0\.self_attn\.(q|k)_proj"},
    "patterns": {
        "target_modules": ["q_proj", "up_proj"],
        "rank_pattern": {"up_proj": 2},
        "alpha_pattern": {"q_proj": 3},
    },
    "embeddings": {"target_modules": ["embed_tokens", "lm_head", "o_proj"]},
    "whole layers": {"target_modules": ["o_proj"], "modules_to_save": ["lm_head", "embed_tokens", "up_proj"]},
}


def train_and_capture(**options):
    """The logits of the model in memory when training ends."""
    with tiny.scene(train_dpo, lr=1e-3, max_steps=3, **options).policy.activate().unpacked() as model:
        return tiny.logits(model)


@pytest.mark.parametrize("flag", ["adapter", "sft_adapter"])
@pytest.mark.parametrize("start", STARTS)
def test_the_output_alone_is_the_trained_model(base, pairs, start, flag):
    adapter = tiny.save_adapter(base, "start", **STARTS[start])
    trained = train_and_capture(base=base, data=pairs, merge=True, **{flag: adapter})
    tiny.assert_close(tiny.logits(tiny.load(base, "out")), trained)
    tiny.assert_close(tiny.logits(tiny.load("out/merged")), trained)
    assert not torch.allclose(tiny.logits(tiny.load(base, adapter)), trained, atol=1e-3)


def test_an_sft_adapter_keeps_its_whole_effect_on_nf4(base, pairs, sft):
    tiny.train(train_dpo, base=base, data=pairs, sft_adapter=sft, quantize="nf4", lr=1e-12, max_steps=1, merge=True)
    expected = tiny.logits(tiny.load(base, sft))
    tiny.assert_close(tiny.logits(tiny.load(base, "out")), expected)
    tiny.assert_close(tiny.logits(tiny.load("out/merged")), expected)


@pytest.mark.parametrize(
    "options", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}]
)
def test_merging_into_tied_embeddings(pairs, options):
    base = tiny.save_model("base", tie_word_embeddings=True)
    adapter = tiny.save_adapter(base, "start", **options)
    tiny.train(train_dpo, base=base, data=pairs, sft_adapter=adapter, max_steps=1, merge=True)
    tiny.assert_close(tiny.logits(tiny.load("out/merged")), tiny.logits(tiny.load(base, "out")))


def test_all_linear_reaches_every_layer_of_a_hybrid_moe_and_the_router_on_request(pairs):
    base = tiny.save_model("base", "qwen3_5_moe_text")
    sft = tiny.save_adapter(base, "sft", target_modules=["q_proj"])
    trained = train_and_capture(base=base, data=pairs, sft_adapter=sft, lora_targets="all-linear,router")
    tiny.assert_close(tiny.logits(tiny.load(base, "out")), trained)
    linear = {name for name, module in tiny.load(base).named_modules() if isinstance(module, torch.nn.Linear)}
    adapted = {
        key[17:].partition(".lora_")[0] for key, weight in tiny.weights().items() if "_B" in key and weight.any()
    }
    assert adapted == linear - {"lm_head"} | {"model.layers.0.mlp.gate", "model.layers.1.mlp.gate"}


def test_micro_batches_and_checkpointing_do_not_change_the_result(pairs):
    options = {"base": tiny.save_model("base", "gpt2"), "data": pairs, "lr": 1e-3, "sft_weight": 0.3}  # has dropout
    tiny.train(train_dpo, output="whole", micro_batch_tokens=4096, gradient_checkpointing="off", **options)
    tiny.train(train_dpo, output="split", micro_batch_tokens=1, gradient_checkpointing="on", **options)
    assert tiny.column("loss", "split") == pytest.approx(tiny.column("loss", "whole"), abs=1e-4)
    tiny.assert_close(tiny.logits(tiny.load("base", "split")), tiny.logits(tiny.load("base", "whole")), 1e-3)


def test_the_reference_is_computed_once_and_only_for_pairs_in_use(base, pairs, monkeypatch):
    seen, log_probs = [], common.PackedScorer.log_probs

    def counting(scorer, role, examples):
        seen.extend([] if role.adapters else [example.prompt.tobytes() for example in examples])
        return log_probs(scorer, role, examples)

    monkeypatch.setattr(common.PackedScorer, "log_probs", counting)
    tiny.train(train_dpo, base=base, data=pairs, epochs=3, eval_steps=4)
    assert len(seen) == len(set(seen)) == 22
    assert [line["step"] for line in tiny.metrics() if "eval_accuracy" in line] == [4, 8, 12, 15]
    seen.clear()
    tiny.train(train_dpo, base=base, data=pairs, max_steps=2, eval_fraction=0, output="short")
    assert len(seen) == 8
    for loss in ("simpo", "orpo"):
        tiny.train(train_dpo, base=base, data=pairs, max_steps=2, eval_fraction=0, output=loss, loss=loss)
    assert len(seen) == 8


def test_a_dry_run_needs_no_weights_and_writes_nothing(capsys):
    Path(tiny.save_model("base"), "model.safetensors").unlink()
    train_dpo.main(["--base", "base", "--dry-run"])
    printed = capsys.readouterr().out
    assert "model-written sample" in printed
    assert "kept 48 of 48 records" in printed
    assert re.search(r"\n12 steps of 4 .*\n[\d,]+ tokens of data an epoch. The weights need 0.00 GB", printed)
    assert [path.name for path in Path().iterdir()] == ["base"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"beta": 0}, "--beta: must be above 0"),
        ({"lr": "nan"}, "--lr"),
        ({"max_length": 513}, "--max-length 513 is above the model's context of 512"),
        ({"max_length": 64, "max_prompt_length": 64}, "--max-prompt-length 64 must be below"),
        ({"label_smoothing": 0.1}, "--loss robust"),
        ({"adapter": "missing"}, "--adapter missing: no adapter_config.json"),
        ({"adapter": "a", "sft_adapter": "b"}, "exclude each other"),
        ({"lora_targets": "q_proj,w_proj"}, "no 'w_proj'"),
        ({"base": "./nowhere"}, "--base ./nowhere"),
        ({"data": "nowhere.jsonl"}, "--data nowhere.jsonl: no such file"),
    ],
)
def test_mistakes_are_named(base, pairs, options, words, capsys):
    assert words in tiny.refusal(train_dpo, capsys, **({"base": base, "data": pairs} | options))


@pytest.mark.parametrize("other", [{"hidden_size": 32}, {"num_hidden_layers": 3}, {"num_hidden_layers": 1}])
def test_an_adapter_for_another_base_is_refused(base, pairs, other, capsys):
    adapter = tiny.save_adapter(tiny.save_model("other", **other), "lora")
    options = {"base": base, "data": pairs, "sft_adapter": adapter}
    assert "was made for other" in tiny.refusal(train_dpo, capsys, **options)
    assert "does not fit the base" in tiny.refusal(train_dpo, capsys, allow_other_base=True, **options)


@pytest.mark.parametrize("options", [{"trainable_token_indices": [4]}, {"layer_replication": [[0, 2], [1, 2]]}])
def test_an_adapter_that_would_move_the_reference_is_refused(base, pairs, options, capsys):
    adapter = tiny.save_adapter(base, "lora", **options)
    assert "only as --sft-adapter" in tiny.refusal(train_dpo, capsys, base=base, data=pairs, adapter=adapter)


def test_the_sft_adapters_chat_template_is_used_and_saved(base, pairs, capsys):
    adapter, tokenizer = tiny.save_adapter(base, "sft"), tiny.tokenizer()
    tokenizer.chat_template = "taught:" + tokenizer.chat_template
    tokenizer.save_pretrained(adapter)
    tiny.train(train_dpo, base=base, data=pairs, sft_adapter=adapter, max_steps=1)
    assert "taught:<|im_start|>user" in capsys.readouterr().out
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template.startswith("taught:")
    assert json.loads(Path("out/adapter_config.json").read_text())["base_model_name_or_path"] == base
