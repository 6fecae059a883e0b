"""Tiny models, adapters and data, built on the spot."""

import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

import common
from benchmarks.harness import DEVICE, make_tokenizer

ROOT = Path(__file__).parents[2]
WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "by", "mat", "hill", "red", "old", "good", "bad"]
VOCABULARY = 320
CLASSIFIER = transformers.AutoModelForSequenceClassification
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "initializer_range": 0.1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "bos_token_id": None,
}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 512}
DENSE = HEADS | {"intermediate_size": 128}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
ARCHITECTURES = {
    "llama": DENSE,
    "qwen3": DENSE,
    "mistral": DENSE | {"sliding_window": 16},
    "gemma2": DENSE | {"sliding_window": 16, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "granite": DENSE | {"logits_scaling": 3.0, "attention_multiplier": 0.5},
    "hrm_text": DENSE | {"num_key_value_heads": 4, "num_hidden_layers": 1, "L_cycles": 1},  # loops over its layers
    "gpt2": {"n_head": 4, "n_positions": 512},
    "qwen3_moe": DENSE | EXPERTS,
    "qwen3_5_moe_text": HEADS
    | EXPERTS
    | {"shared_expert_intermediate_size": 64, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "lfm2": DENSE | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "mamba": {"state_size": 4},
}


def tokenizer():
    return make_tokenizer([" ".join(WORDS), " ".join(reversed(WORDS)), "user assistant system"], VOCABULARY)


def config(kind="llama", **options):
    return transformers.AutoConfig.for_model(kind, **(SIZES | ARCHITECTURES[kind] | options))


def save_model(path, kind="llama", auto=transformers.AutoModelForCausalLM, seed=0, **options):
    torch.manual_seed(seed)
    auto.from_config(config(kind, **options)).save_pretrained(path)
    tokenizer().save_pretrained(path)
    return str(path)


def load(base, adapter=None, auto=transformers.AutoModelForCausalLM, **options):
    """With plain transformers and PEFT."""
    model = auto.from_pretrained(base, **({"dtype": torch.float32, "device_map": {"": DEVICE}} | options))
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return (peft.PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


def randomize(model, seed=1):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator).to(parameter)


def save_adapter(base, path, auto=transformers.AutoModelForCausalLM, seed=1, **options):
    torch.manual_seed(seed)
    labels = {"num_labels": 1} if auto is CLASSIFIER else {}
    model = peft.get_peft_model(auto.from_pretrained(base, **labels), peft.LoraConfig(**options))
    randomize(model, seed)
    model.save_pretrained(path)
    return str(path)


def random_pairs(count, seed=0):
    generator = random.Random(seed)

    def turn(role, first):
        words = [first, *generator.choices(WORDS, k=generator.randint(1, 20))]
        return [{"role": role, "content": " ".join(words)}]

    return [
        {"prompt": turn("user", "the"), "chosen": turn("assistant", "good"), "rejected": turn("assistant", "bad")}
        for _ in range(count)
    ]


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def flags(**options):
    options = {"dtype": "float32", "quantize": "none", "output": "out", "show_samples": 0} | options
    argv = []
    for name, value in options.items():
        if value is not None:
            argv += [
                f"--{name.replace('_', '-')}",
                *map(str, value if type(value) is list else [value] * (value is not True)),
            ]
    return argv


def metrics(output="out"):
    return [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]


def column(name, output="out"):
    return [line[name] for line in metrics(output) if name in line]


def train(script, **options):
    script.main(flags(**options))
    return metrics(options.get("output", "out"))


def refusal(script, capsys, **options):
    """The message of a run that must end with exit status 2."""
    with pytest.raises(SystemExit) as stop:
        script.main(flags(**options))
    assert stop.value.code == 2
    return capsys.readouterr().err


def run_loading_code(capsys):
    """What a run has printed. Returns its variables, and all that was `printed`."""
    names = {"printed": capsys.readouterr().out}
    exec("\n".join(re.findall(r"^    (.*)", names["printed"].partition("To load it")[2], re.M)), names)
    return names


def weights(output="out"):
    (file,) = Path(output).glob("*.safetensors")
    return safetensors.torch.load_file(file)


def logits(model):
    with torch.no_grad():
        return model(torch.arange(3, 40, device=DEVICE)[None]).logits


def assert_close(actual, expected, tolerance=1e-4):
    """Relative to the largest entry, so that small gradients are held to the same standard as large ones."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = (torch.cat([side[key].flatten() for key in sorted(side)]) for side in (actual, expected))
    assert expected.abs().max() > 0
    assert (actual.cpu().float() - expected.cpu().float()).abs().max() <= tolerance * expected.abs().max().cpu()


def spy_on_gradients(monkeypatch):
    """The gradients of every optimizer step, on either side."""
    steps, step = [], torch.optim.AdamW.step

    def recording(optimizer, *args, **kwargs):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        steps.append(torch.cat([p.grad.flatten() for p in parameters if p.grad is not None]))
        return step(optimizer, *args, **kwargs)

    monkeypatch.setattr(torch.optim.AdamW, "step", recording)
    return steps


def scene(script, *, trained=True, **options):
    """The parts that a script makes: when its run ends, or just before its first step."""
    seen = types.SimpleNamespace()

    def watch(owner, name, note):
        function = getattr(owner, name)

        def watched(*inputs, **named):
            result = function(*inputs, **named)
            vars(seen).update(note(inputs[0], result))
            return result

        patch.setattr(owner, name, watched)

    def before_the_steps(run, _):
        vars(seen).update(run=run, optimizer=run.optimizer, policy=run.trainee.role)
        if not trained:
            raise common.NothingToTrain
        return {}

    with pytest.MonkeyPatch.context() as patch:
        watch(common, "announce", lambda job, _: {"job": job})
        watch(common.RoleFiles, "load", lambda _, roles: {"roles": roles})
        watch(common.Rollouts, "__init__", lambda rollouts, _: {"rollouts": rollouts, "rewards": rollouts.rewards})
        watch(common.Run, "steps", before_the_steps)
        script.main(flags(**options))
    return seen


def episode(log_probs, reward, ended=True):
    """Of one turn."""
    log_probs, nothing = torch.tensor(log_probs), np.zeros(0, np.int32)
    response = common.Response(np.zeros(len(log_probs), np.int32), log_probs, 0 * log_probs, 0 * log_probs)
    return common.Episode(
        None, common.Trajectory.starting_with(nothing).with_turn(nothing, response), ended, [], reward
    )


def during_step(monkeypatch, number, action):
    """Call `action(run)` as that step begins."""
    steps = common.Run.steps

    def disturbed(run, *inputs):
        for batch in steps(run, *inputs):
            if run.step + 1 == number:
                action(run)
            yield batch

    monkeypatch.setattr(common.Run, "steps", disturbed)


def interrupted(script, after, **options):
    """A run that SIGTERM stops after some steps."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="143"):
        during_step(patch, after + hasattr(script, "RolloutLoop"), lambda _: signal.raise_signal(signal.SIGTERM))
        script.main(flags(**options))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def launch_machines(script, argv):
    """Two torchruns of one process each."""
    port = free_port()
    return [launch(script, argv, torchrun=f"--nnodes 2 --node-rank {rank} --master-port {port}") for rank in (0, 1)]


def launch(script, argv, processes=1, torchrun="", **options):
    """A script as a user starts it. Several processes run on the CPU and meet on the loopback address."""
    launcher, environment = [], os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    if processes > 1:
        torchrun = f"--nproc-per-node {processes} --master-port {free_port()}"
    if torchrun:
        launcher = f"-m torch.distributed.run --master-addr 127.0.0.1 {torchrun}".split()
        environment |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *launcher, str(ROOT / script), *argv]
    return subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )


def finish(process, status=0):
    printed = process.communicate(timeout=300)[0]
    assert process.returncode == status, printed
    return printed


def without_time(lines):
    return [{name: value for name, value in line.items() if name != "seconds"} for line in lines]


def copy_checkpoint(source, step, target):
    shutil.copytree(Path(source, f"checkpoint-{step}"), Path(target, f"checkpoint-{step}"))


def assert_same_run(actual, expected):
    """Bit for bit on a CPU. A GPU's sums come in varying order."""
    tolerance = 0 if DEVICE.type == "cpu" else 2e-3
    for line, expected_line in zip(without_time(metrics(actual)), without_time(metrics(expected)), strict=True):
        assert line == pytest.approx(expected_line, rel=tolerance, abs=tolerance)
    assert_close(weights(actual), weights(expected), tolerance)


def trainable(base, adapter, **options):
    return peft.PeftModel.from_pretrained(load(base, **options), adapter, is_trainable=True)


def in_our_order(records):
    return [records[index] for index in next(common.shuffled_epochs(len(records), 42))]


def trl_settings(steps):
    settings = {"output_dir": "trl", "per_device_train_batch_size": 4, "max_steps": steps, "logging_steps": 1}
    settings |= {"learning_rate": 2e-3, "lr_scheduler_type": "cosine", "train_sampling_strategy": "sequential"}
    return settings | {"bf16": False, "use_cpu": DEVICE.type == "cpu", "report_to": "none", "save_strategy": "no"}


def trl_losses(trainer):
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]
