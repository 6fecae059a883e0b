"""Config files, the command line's messages, a published recipe's flags, and edited scripts."""

import runpy
from collections import Counter
from pathlib import Path

import datasets
import pytest
import tiny
import torch
import trl
from references import network_of

import common
import train_dpo
import train_grpo
import train_sft


def test_a_config_file_takes_either_spelling_and_the_command_line_wins():
    Path("run.yaml").write_bytes(
        "\ufeffmax_steps: 7\r\nlr: 1e-4\r\nlora-r: 4\r\ndata: [a.jsonl, -b.jsonl]\r\nrslora: false\r\nmerge: true\r\n"
        "gradient_checkpointing: on\r\noutput: 010\r\ntemplate-options: {enable_thinking: false}\r\nseed:\r\n".encode()
    )
    values = train_dpo.RECIPE.parse(["--lora-r", "8", "--config", "run.yaml"]).values()
    expected = {"max_steps": 7, "lr": 1e-4, "lora_r": 8, "data": ("a.jsonl", "-b.jsonl"), "rslora": False, "seed": 42}
    expected |= {"merge": True, "gradient_checkpointing": "on", "output": "010"}
    assert values.items() >= (expected | {"template_options": '{"enable_thinking": false}'}).items()
    assert train_dpo.RECIPE.parse(["--config", "run.yaml", "--data", "c"]).data.data == ("c",)
    assert train_dpo.RECIPE.parse(["--config", "run.yaml", "--epochs", "2"]).training.max_steps is None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("learning_rate: 1", "Did you mean --lr?"),
        ("lr: -1", "must be above 0"),
        ("merge: perhaps", "true or false"),
        ("lr: [1, 2]", "one value"),
        ("max-steps: 1\nmax_steps: 2", "twice"),
        ("- lr", "on each line"),
        ("lr: [", "line 1"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(text, words, capsys):
    Path("run.yaml").write_text(text)
    message = tiny.refusal(train_dpo, capsys, config="run.yaml")
    assert message.startswith("error: --config run.yaml: ") and words in message


def test_a_tilde_is_the_home_folder_in_paths_and_stays_in_text(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    Path("run.yaml").write_text("output: ~/run\ndata: [~/a.jsonl]\nsystem_prompt: ~/ is your home\n")
    options = train_dpo.RECIPE.parse(["--config", "run.yaml", "--base=~/model"])
    assert (options.output.output, options.model.base) == ("/home/me/run", "/home/me/model")
    assert (options.data.data, options.data.system_prompt) == (("/home/me/a.jsonl",), "~/ is your home")


def test_a_runs_own_file_repeats_it(base, pairs):
    options = {"base": base, "data": pairs, "max_steps": 2, "no_rslora": True, "system_prompt": "no: #1\n-é", "seed": 3}
    tiny.train(train_dpo, **options)
    train_dpo.main(["--config", "out/run.yaml", "--output", "again"])
    tiny.assert_same_run("again", "out")


@pytest.mark.parametrize(
    ("script", "given", "meant"),
    [
        (train_dpo, "--learning_rate", "--lr"),
        (train_dpo, "--max_steps=3", "--max-steps"),
        (train_dpo, "--epoch", "--epochs"),
        (train_dpo, "--num-train-epochs", "--epochs"),
        (train_grpo, "--beta", "--kl-coef"),
    ],
)
def test_an_unknown_flag_gets_one_line_with_the_nearest(script, given, meant, capsys):
    with pytest.raises(SystemExit, match="2"):
        script.main([given, "1"])
    assert (
        capsys.readouterr().err == f"error: this script has no flag {given.partition('=')[0]}. Did you mean {meant}?\n"
    )


def test_the_help_begins_with_the_usual_flags_and_has_the_scripts_own_defaults():
    usual, _, _ = " ".join(train_grpo.RECIPE.parser().format_help().split()).partition(" rewards: ")
    assert "--batch-size N episodes a step" in usual and "--reward-function" in usual and "--seed" not in usual
    assert "by default 4096" in " ".join(train_sft.RECIPE.parser().format_help().split())


def test_weight_decay_and_adams_betas_give_trls_weights(base, sft):
    records = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in tiny.random_pairs(12)]
    settings = {"weight_decay": 5.0, "adam_beta1": 0.5, "adam_beta2": 0.7}
    options = {"base": base, "adapter": sft, "data": tiny.write_jsonl("a.jsonl", records), "eval_fraction": 0}
    scene = tiny.scene(train_sft, batch_size=4, lr=2e-3, warmup=0, **options, **settings)

    examples = [item.example for item in tiny.in_our_order(list(scene.job.items))]
    rows = [
        {"input_ids": [*prompt, *answer], "completion_mask": [0] * len(prompt) + [1] * len(answer)}
        for prompt, (answer,) in examples
    ]
    model = tiny.trainable(base, sft)
    config = trl.SFTConfig(**tiny.trl_settings(3), **settings, completion_only_loss=True)
    data = datasets.Dataset.from_list(rows)
    trl.SFTTrainer(model, args=config, train_dataset=data, processing_class=tiny.tokenizer()).train()
    tiny.assert_close(tiny.logits(tiny.load(base, "out")), tiny.logits(model.eval()), 1e-3)


def test_lora_dropout_is_pefts_in_training_and_absent_otherwise(base):
    adapter = tiny.save_adapter(base, "lora", target_modules=["q_proj", "k_proj"], lora_dropout=0.5)
    options = {"base": base, "adapter": adapter, "data": tiny.write_jsonl("a.jsonl", tiny.random_pairs(4))}
    network = tiny.scene(train_sft, trained=False, lora_dropout=0.5, **options).policy.network
    example = network.random_example(9, 4)
    torch.manual_seed(0)
    ours = network.score([example]).log_probs
    model = tiny.trainable(base, adapter).train()
    torch.manual_seed(0)
    ids = torch.tensor([[*example.prompt, *example.answers[0]]], device=tiny.DEVICE)
    logits = model(ids[:, :-1]).logits[0, -4:]
    tiny.assert_close(ours, -torch.nn.functional.cross_entropy(logits, ids[0, -4:], reduction="none"))
    with torch.no_grad():
        plain = network_of(base, adapter).score([example]).log_probs
        tiny.assert_close(network.score([example]).log_probs, plain)
    assert (ours - plain).abs().max() > 1e-2


def test_lora_dropout_is_refused_where_it_would_be_skipped(base, pairs, capsys):
    adapter = tiny.save_adapter(base, "dora", target_modules=["q_proj"], use_dora=True)
    printed = tiny.refusal(train_sft, capsys, base=base, data=pairs, adapter=adapter, lora_dropout=0.1)
    assert "--lora-dropout can't be applied to DoRA" in printed


def test_sources_have_weights_and_a_limit_and_no_repeat_is_held_out(base):
    sources = []
    for name in ("cat", "dog"):
        records = [{"prompt": f"{name} {number}", "completion": name} for number in range(30)]
        sources.append(tiny.write_jsonl(f"{name}.jsonl", records))
    options = {"base": base, "data": sources, "data_weights": [2, 0.5], "max_samples": 20, "eval_fraction": 0.2}
    job = train_sft.prepare(train_sft.RECIPE.parse(tiny.flags(**options)))
    trained, held = (
        Counter(tiny.tokenizer().decode(item.example.prompt) for item in side) for side in (job.items, job.held_out)
    )
    held_dogs = sum("dog" in prompt for prompt in held)
    assert (held.total(), len(held), trained.keys() & held.keys()) == (8, 8, set())
    assert [count for prompt, count in trained.items() if "cat" in prompt] == [2] * (12 + held_dogs)
    assert [count for prompt, count in trained.items() if "dog" in prompt] == [1] * ((21 - held_dogs) // 2)


def test_a_weights_fraction_takes_exactly_its_share(base):
    data = tiny.write_jsonl("a.jsonl", tiny.random_pairs(10))
    flags = tiny.flags(base=base, data=data, data_weights=[1.1], eval_fraction=0)
    assert len(train_sft.prepare(train_sft.RECIPE.parse(flags)).items) == 11


def test_an_edited_script_has_runs_of_its_own(base, pairs, capsys):
    text = (tiny.ROOT / "train_dpo.py").read_text()
    Path("copied.py").write_text(text.replace("\n", " \n"), newline="\r\n")
    Path("edited.py").write_text(text.replace("FREE_FALL = 2", "FREE_FALL = 3"))
    copied, edited = (runpy.run_path(str(Path(f"{name}.py").resolve()))["main"] for name in ("copied", "edited"))
    flags = tiny.flags(base=base, data=pairs, max_steps=1, output=None)
    stock = train_dpo.main(flags).folder
    assert edited(flags).folder != stock
    for main, extra, words in ((copied, [], "finished"), (edited, ["--output", str(stock)], "another version of")):
        with pytest.raises(SystemExit):
            main([*flags, *extra])
        assert words in capsys.readouterr().err
    longer = edited([*flags, "--output", str(stock), "--allow-other-script", "--max-steps", "2"])
    assert [line["step"] for line in longer.history] == [1, 2]


def test_the_card_says_what_was_learned_before_the_settings(base, pairs):
    outcome = train_dpo.main(tiny.flags(base=base, data=pairs, max_steps=2, lr=1e-3))
    summary, _, settings = Path("out/README.md").read_text().partition("## Settings")
    assert "to prefer the chosen answers" in summary and outcome.verdict in summary and "--lr" in settings
    assert f"| loss | 0.693 | {outcome.metrics['eval_loss']:.3f} |" in summary
    commands = common.adapter_commands(Path("out"), "out", "org/model", "abc123", 8, common.ParserFlags())
    assert all("org/model --revision abc123" in command for command in commands if "org/model" in command)
