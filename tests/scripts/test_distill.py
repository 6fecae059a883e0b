"""On-policy distillation."""

import json
from pathlib import Path

import datasets
import pytest
import tiny
import torch
import transformers
import trl

import common
import train_distill


@pytest.fixture
def options(base, pairs):
    return {"base": base, "data": pairs, "max_new_tokens": 8, "batch_size": 4, "max_steps": 1, "eval_fraction": 0}


@pytest.mark.parametrize(("beta", "temperature", "targets"), [(1, 1, "q_proj"), (0, 0.7, "q_proj"), (0.3, 1, "v_proj")])
def test_the_loss_and_the_gradients_equal_trls(options, base, beta, temperature, targets, monkeypatch):
    monkeypatch.setattr(common, "SMALLEST_CHUNK", 5)
    monkeypatch.setattr(common, "CPU_CHUNK_LOGITS", 1)
    teacher = tiny.save_model("teacher", "granite", seed=3, hidden_size=32)
    adapter = tiny.save_adapter(base, "lora", target_modules=[targets])
    gradients = tiny.spy_on_gradients(monkeypatch)
    options |= {"teacher": teacher, "adapter": adapter, "lr": 2e-3, "max_grad_norm": 1e6, "micro_batch_tokens": 60}
    episodes = tiny.scene(train_distill, beta=beta, temperature=temperature, **options).rollouts.latest

    settings = tiny.trl_settings(1)
    del settings["train_sampling_strategy"]
    trainer = trl.DistillationTrainer(
        model=tiny.trainable(base, adapter),
        teacher_model=tiny.load(teacher),
        args=trl.DistillationConfig(
            **settings, beta=beta, temperature=temperature, shuffle_dataset=False, max_grad_norm=1e6
        ),
        train_dataset=datasets.Dataset.from_list([{"prompt": each.sample.conversation.prompt} for each in episodes]),
        processing_class=tiny.tokenizer(),
    )
    trainer._generate_single_turn = lambda *_, **__: [episode.response.ids.tolist() for episode in episodes]
    assert tiny.column("policy_loss") == pytest.approx(tiny.trl_losses(trainer), abs=2e-4)
    tiny.assert_close(gradients[0], gradients[1], 1e-3)


def own_kl(student, teacher, episodes, teacher_prompt=lambda episode: episode.trajectory.prompt, order=slice(None)):
    """The reverse KL a token, through the models' own forward."""

    def log_probs(model, prompt, response):
        ids = torch.tensor([[*prompt, *response[:-1]]], device=tiny.DEVICE)
        return model(ids).logits[0, -len(response) :, : tiny.VOCABULARY].log_softmax(-1)

    sums = []
    for episode in episodes:
        ours = log_probs(student, episode.trajectory.prompt, episode.response.ids)
        theirs = log_probs(teacher, teacher_prompt(episode), episode.response.ids)[:, order]
        sums.append((ours.exp() * (ours - theirs)).sum(-1))
    return torch.cat(sums).mean()


@pytest.mark.parametrize("checkpointing", ["on", "off"])
def test_an_adapter_teaches_on_the_students_base_also_through_the_head(options, base, checkpointing, monkeypatch):
    teacher = tiny.save_adapter(base, "teacher", seed=4, target_modules=["v_proj", "lm_head"])
    student = tiny.save_adapter(base, "student", target_modules=["q_proj", "lm_head"])
    loads, load = [], common.load_model
    monkeypatch.setattr(common, "load_model", lambda *inputs: loads.append(1) or load(*inputs))
    gradients = tiny.spy_on_gradients(monkeypatch)
    options |= {"teacher": teacher, "adapter": student, "gradient_checkpointing": checkpointing, "max_grad_norm": 1e6}
    episodes = tiny.scene(train_distill, lr=1e-3, **options).rollouts.latest
    model = tiny.trainable(base, student)
    kl = own_kl(model, tiny.load(base, teacher), episodes)
    kl.backward()
    assert (tiny.column("kl"), len(loads)) == ([pytest.approx(kl.item(), rel=1e-3)], 1)
    expected = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
    tiny.assert_close(gradients[0], expected, 1e-3)


def test_only_the_teacher_gets_its_prompt(options, base):
    episodes = tiny.scene(train_distill, teacher_prompt="good <|im_end|>", **options).rollouts.latest
    tokenizer = tiny.tokenizer()
    text = tokenizer.encode("system\ngood <|im_end|>", split_special_tokens=True)
    system = [1, *text, 2, *tokenizer.encode("\n")]
    kl = own_kl(tiny.load(base), tiny.load(base), episodes, lambda episode: [*system, *episode.trajectory.prompt])
    assert tiny.column("kl") == [pytest.approx(kl.item(), rel=1e-3)]


def test_a_base_student_learns_to_end_as_it_does_itself_from_a_teacher_with_a_larger_head(options):
    student = tiny.save_model("student", eos_token_id=0)
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token, tokenizer.chat_template = "<|pad|>", None
    tokenizer.save_pretrained(student)
    Path(student, "chat_template.jinja").unlink(missing_ok=True)
    teacher = tiny.save_model("teacher", seed=3, vocab_size=tiny.VOCABULARY + 16)
    episodes = tiny.scene(train_distill, teacher=teacher, **options | {"base": student}).rollouts.latest

    def templated(episode):
        prompt = episode.sample.conversation.prompt
        return tiny.tokenizer().apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]

    swapped = [2, 1, 0, *range(3, tiny.VOCABULARY)]
    kl = own_kl(tiny.load(student), tiny.load(teacher), episodes, templated, swapped)
    assert tiny.column("kl") == [pytest.approx(kl.item(), rel=1e-4)]


def test_another_vocabulary_or_no_teacher_is_refused_before_the_weights_load(options, monkeypatch, capsys):
    monkeypatch.delattr(common, "load_model")
    teacher = tiny.save_model("teacher")
    tiny.make_tokenizer(["other words entirely"], tiny.VOCABULARY).save_pretrained(teacher)
    assert "another vocabulary" in tiny.refusal(train_distill, capsys, teacher=teacher, **options)
    assert "give a --teacher" in tiny.refusal(train_distill, capsys, **options)
    assert "fit its context" in tiny.refusal(train_distill, capsys, teacher_prompt="cat " * 600, **options)


def test_default_flags_learn_and_a_stopped_run_resumes_to_the_same_end(options, base, capsys):
    teacher = tiny.save_adapter(base, "teacher", seed=4, target_modules=["v_proj", "down_proj"])
    options |= {"teacher": teacher, "max_steps": 16, "batch_size": 8, "eval_fraction": 0.5}
    outcome = train_distill.main(tiny.flags(**options))
    assert outcome.metrics["eval_kl"] < 0.7 * outcome.metrics["eval_kl_start"]
    assert outcome.verdict.startswith("Learned: the held-out kl")
    lines = list(map(json.loads, Path("out/evaluation.jsonl").read_text().splitlines()))
    assert len(lines) == 11 and all(line["kl"] > 0 and line["episodes"][0]["response"] for line in lines)
    tiny.interrupted(train_distill, 5, output="again", **options)
    tiny.train(train_distill, output="again", **options)
    tiny.assert_same_run("again", "out")


@pytest.mark.parametrize("extra", [{"full_finetune": True}, {"teacher_quantize": "nf4"}])
def test_a_full_fine_tune_and_a_quantized_teacher_train(options, base, extra):
    teacher = tiny.save_model("teacher", seed=3)
    options |= {"max_steps": 6, "lr": 3e-3, "lr_schedule": "constant"}
    lines = tiny.train(train_distill, teacher=teacher, **options, **extra)
    assert lines[-1]["kl"] < lines[0]["kl"]
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template
