"""train_reward.py against TRL and plain PEFT, and its result in PPO."""

import datasets
import families
import pytest
import tiny
import trl
from references import own_score, scores_of
from tiny import CLASSIFIER

import common
import train_ppo
import train_ppo_multiadapter
import train_reward


def train(**options):
    return tiny.train(train_reward, show_samples=None, **options)


def test_losses_and_gradients_equal_trls(base, reward_adapter, monkeypatch):
    records, gradients = tiny.random_pairs(12), tiny.spy_on_gradients(monkeypatch)
    options = {"adapter": reward_adapter, "eval_fraction": 0, "lr": 2e-3, "warmup": 0, "batch_size": 4}
    train(base=base, data=tiny.write_jsonl("pairs.jsonl", records), micro_batch_tokens=90, **options)
    trainer = trl.RewardTrainer(
        tiny.trainable(base, reward_adapter, auto=CLASSIFIER, num_labels=1),
        args=trl.RewardConfig(**tiny.trl_settings(3), center_rewards_coefficient=0.01),
        train_dataset=datasets.Dataset.from_list(tiny.in_our_order(records)),
        processing_class=tiny.tokenizer(),
    )
    assert tiny.column("loss") == pytest.approx(tiny.trl_losses(trainer), rel=1e-3)
    for step in range(3):
        tiny.assert_close(gradients[step], gradients[3 + step], 1e-3)


@pytest.mark.parametrize("ends_in_pad", [False, True])
def test_plain_peft_and_every_role_give_the_trained_scores(ppo, ends_in_pad, capsys):
    base, tokenizer = tiny.save_model("base", pad_token_id=2 if ends_in_pad else 0), tiny.tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_end|>{{ '\\n' }}", "<|im_end|>")
    tokenizer.save_pretrained(base)
    sft, records = tiny.save_adapter(base, "sft", target_modules=["q_proj", "lm_head"]), tiny.random_pairs(6, seed=5)
    held_out = tiny.write_jsonl("held.jsonl", records)
    last = train(base=base, data=ppo["data"], eval_data=held_out, sft_adapter=sft, epochs=4, output="reward")[-1]
    names = tiny.run_loading_code(capsys)

    def score(prompt, answer):
        return own_score(names["model"], tokenizer.apply_chat_template(prompt + answer)["input_ids"])

    margins = [score(r["prompt"], r["chosen"]) - score(r["prompt"], r["rejected"]) for r in records]
    assert last["eval_margin"] == pytest.approx(sum(margins) / 6, abs=1e-3)
    assert abs(last["eval_margin"]) > 0.05
    for flags in (
        {"reward_model": "reward", "value_model": sft},
        {"reward_adapter": "reward", "value_adapter": "reward"},
    ):
        prompts, scores = scores_of(
            tiny.scene(train_ppo, trained=False, **(ppo | flags | {"base": base})), ["good dog"]
        )
        turns = [{"role": "user", "content": prompts[0]}], [{"role": "assistant", "content": "good dog"}]
        assert scores == pytest.approx([score(*turns)], abs=1e-4)


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_ppo_holds_the_base_as_the_reward_was_trained_and_checks_it_on_pairs(ppo, quantize, capsys):
    train(base=ppo["base"], data=ppo["data"], quantize=quantize, epochs=8, eval_fraction=0, output="reward")
    script = train_ppo if quantize == "nf4" else train_ppo_multiadapter  # whose own default is the other
    scene = tiny.scene(script, trained=False, reward_adapter="reward", quantize=None, **ppo)
    assert scene.job.options.model.quantize == quantize
    assert "prefers the chosen answer in 22 of 22 pairs" in capsys.readouterr().out


@pytest.mark.parametrize("kind", families.MULTIMODAL)
def test_the_printed_code_scores_as_training_did_on_a_multimodal_base(pairs, kind, capsys):
    options = {"base": families.save("base", kind), "data": pairs, "max_steps": 2, "lr": 1e-2, "eval_fraction": 0}
    scorer = tiny.scene(train_reward, show_samples=None, **options).policy
    ids = tiny.run_loading_code(capsys)["inputs"]["input_ids"][0].cpu().numpy()
    expected = scorer.last_numbers([common.Example(ids[:-1], (ids[-1:],))]).item()
    assert abs(expected) > 0.01
    assert float(capsys.readouterr().out) == pytest.approx(expected, rel=1e-3)


def test_a_sampled_space_is_not_doubled_by_a_template_that_writes_one():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    reader = common.RewardInput(tokenizer, tiny.config(), adapter=None, items=[], date=None)
    conversation = common.Conversation(1, [{"role": "user", "content": "Q"}], answers=[], tools=None, record={})
    assert tokenizer.decode(reader.encode(conversation, " good")) == "user: Q<|im_end|>assistant: good<|im_end|>"


def test_a_continued_adapter_is_judged_against_its_own_start(base, pairs, capsys):
    first = train(base=base, data=pairs, epochs=4, eval_fraction=0.3, output="first")[-1]
    assert "Learned" in capsys.readouterr().out
    last = train(base=base, data=pairs, adapter="first", eval_fraction=0.3, lr=1e-12, max_steps=1)[-1]
    assert last["eval_loss_start"] == pytest.approx(first["eval_loss"], rel=1e-4)
    assert "Barely moved" in capsys.readouterr().out


def test_a_held_out_prompt_is_not_trained_on_however_its_answers_begin(base, capsys):
    def records(beginning, count):
        return [
            {"prompt": f"Q{n}", "chosen": f"{beginning} good", "rejected": f"{beginning} bad"} for n in range(count)
        ]

    files = {"data": records("the", 4), "eval_data": records("a cat", 5)}
    train_reward.main(
        tiny.flags(
            base=base,
            show_samples=None,
            dry_run=True,
            **{k: tiny.write_jsonl(f"{k}.json", v) for k, v in files.items()},
        )
    )
    assert "left out 4 of 5 in --eval-data" in capsys.readouterr().out
