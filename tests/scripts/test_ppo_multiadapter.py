"""Four roles on one base, against the same adapters loaded alone."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from references import own_score, scores_of
from tiny import CLASSIFIER

import common
import train_ppo
import train_ppo_multiadapter as multiadapter


def assert_rewards_equal_pefts(ppo, given, standard, quantize="none"):
    scene = tiny.scene(multiadapter, reward_adapter=given, quantize=quantize, lr=1e-2, output="scored", **ppo)
    responses = ["good dog", "a cat sat on the old red mat"]
    prompts, scores = scores_of(scene, responses)
    options = {"quantization_config": common.nf4_config(torch.float32)} if quantize == "nf4" else {}
    model = tiny.load(ppo["base"], standard, CLASSIFIER, num_labels=1, **options)
    texts = [
        f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n{response}<|im_end|>\n"
        for prompt, response in zip(prompts, responses, strict=True)
    ]
    assert scores == pytest.approx([own_score(model, tiny.tokenizer().encode(text)) for text in texts], abs=1e-4)


@pytest.mark.parametrize("quantize", ["none", "nf4"])
@pytest.mark.parametrize(
    "oddity", [{}, {"task_type": None}, {"modules_to_save": ["scores"]}, {"modules_to_save": None}]
)
def test_the_reward_equals_that_of_the_adapter_alone(ppo, reward_adapter, oddity, quantize):
    config = Path(shutil.copytree(reward_adapter, "odd"), "adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | oddity))
    assert_rewards_equal_pefts(ppo, "odd", reward_adapter, quantize)


@pytest.mark.parametrize("checkpointing", ["on", "off"])
def test_an_update_equals_that_of_separate_models(ppo, base, sft, reward_adapter, checkpointing, monkeypatch):
    value = tiny.save_adapter(base, "value", CLASSIFIER, seed=5, r=2, task_type="SEQ_CLS", target_modules="all-linear")
    options = ppo | {"adapter": sft, "lr": 1e-3, "temperature": 1, "kl_coef": 0.2, "max_steps": 1}
    gradients = tiny.spy_on_gradients(monkeypatch)
    (separate,) = tiny.train(train_ppo, reward_model=reward_adapter, value_model=value, output="separate", **options)
    options |= {"gradient_checkpointing": checkpointing, "micro_batch_tokens": 50, "ref_adapter": sft}
    (shared,) = tiny.train(multiadapter, reward_adapter=reward_adapter, value_adapter=value, **options)
    for name in ("reward", "kl", "policy_loss", "value_loss", "grad_norm"):
        assert shared[name] == pytest.approx(separate[name], abs=1e-4)
    assert len(gradients) == 8
    for step in range(4):  # sorted, since one base holds the two adapters' weights interleaved
        tiny.assert_close(gradients[4 + step].sort().values, gradients[step].sort().values, 1e-3)
    tiny.assert_close(tiny.weights("out"), tiny.weights("separate"), 1e-3)
    tiny.assert_close(tiny.weights("out/value"), tiny.weights("separate/value"), 1e-3)


def test_only_the_policy_and_the_value_change(ppo, base, sft, reward_adapter, monkeypatch):
    before = {}
    tiny.during_step(
        monkeypatch, 1, lambda run: before.update(copy.deepcopy(run.optimizer.memory.first.model.state_dict()))
    )
    reference = tiny.save_adapter(base, "reference", seed=7, r=5, target_modules=["k_proj", "v_proj"])
    roles = {
        "adapter": sft,
        "ref_adapter": reference,
        "reward_adapter": reward_adapter,
        "value_adapter": reward_adapter,
    }
    Path("template.jinja").write_text("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    roles |= {"quantize": "nf4", "dtype": "bfloat16", "chat_template": "template.jinja"}
    model, lines = tiny.scene(multiadapter, **roles, **ppo).policy.network.model, tiny.metrics()
    changed = {name for name, weight in model.state_dict().items() if not torch.equal(weight, before[name])}
    assert {name.split(".")[-2] for name in changed} == {"policy", "critic"}
    assert abs(lines[0]["kl"]) > 0.01  # the reference is another model
    assert lines[1]["kl_coef"] == pytest.approx(0.2 * (1 - 0.2 * 6 / 10_000))


def test_a_resumed_run_equals_an_uninterrupted_one(ppo, reward_adapter):
    options = ppo | {"reward_adapter": reward_adapter, "value_adapter": reward_adapter, "quantize": "nf4", "lr": 1e-3}
    tiny.train(multiadapter, save_steps=1, **options)
    tiny.copy_checkpoint("out", 1, "resumed")
    tiny.train(multiadapter, output="resumed", **options)
    tiny.assert_same_run("resumed", "out")


def test_the_policys_template_never_reaches_the_reward(ppo, reward_adapter):
    Path("prompt.jinja").write_text("Q: {{ messages[0].content }} A:")
    assert_rewards_equal_pefts(ppo | {"chat_template": "prompt.jinja"}, reward_adapter, reward_adapter)


def test_a_resume_refuses_a_retrained_reward_adapter(ppo, base, capsys):
    tiny.save_adapter(base, "reward", CLASSIFIER, task_type="SEQ_CLS")
    tiny.train(multiadapter, reward_adapter="reward", save_steps=1, **ppo)
    tiny.copy_checkpoint("out", 1, "resumed")
    tiny.save_adapter(base, "reward", CLASSIFIER, seed=9, task_type="SEQ_CLS")
    assert "the reward adapter was" in tiny.refusal(
        multiadapter, capsys, reward_adapter="reward", output="resumed", **ppo
    )


def test_wrong_adapters_are_refused(ppo, sft, reward_adapter, capsys):
    def refusal(**options):
        return tiny.refusal(multiadapter, capsys, **(ppo | {"reward_adapter": reward_adapter} | options))

    other = tiny.save_adapter(tiny.save_model("other", hidden_size=32), "lora", CLASSIFIER, task_type="SEQ_CLS")
    assert "give a reward: --reward-adapter" in refusal(reward_adapter=None)
    assert "holds no `score` head" in refusal(reward_adapter=sft)
    for flag in ("reward", "value", "ref"):
        assert f"--{flag}-adapter typo: no adapter_config.json" in refusal(**{f"{flag}_adapter": "typo"})
        assert f"--{flag}-adapter lora was made for other" in refusal(**{f"{flag}_adapter": other})
    assert "does not fit the base" in refusal(reward_adapter=other, allow_other_base=True)
