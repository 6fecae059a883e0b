"""The template that a base without one gets for questions and answers."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import transformers
from chats import STOP, turn

import common
import train_dpo
import train_grpo
import train_reward
import train_sft


@pytest.fixture
def bare(base):
    shutil.copytree(base, "bare")
    Path("bare/chat_template.jinja").unlink()
    return "bare"


def pairs_file(prompt_end="?", gap=""):
    pairs = [{"prompt": word + prompt_end, "chosen": f"{gap}good", "rejected": f"{gap}bad"} for word in tiny.WORDS]
    return tiny.write_jsonl("pairs.jsonl", pairs)


def first_texts(script, **options):
    job = script.prepare(script.RECIPE.parse(tiny.flags(eval_fraction=0, show_samples=None, **options)))
    prompt, answers = job.items[0].example
    return job.chat.tokenizer.decode(prompt), job.chat.tokenizer.decode(answers[0])


@pytest.mark.parametrize("script", [train_sft, train_dpo])
def test_questions_and_answers_are_labelled_as_the_saved_tokenizer_labels_them(script, bare, capsys):
    options = {"base": bare, "data": pairs_file()}
    prompt, answer = first_texts(script, **options)
    assert (prompt, answer) == ("User: the?\n\nAssistant:", f" good{STOP}")
    printed = capsys.readouterr().out
    assert "--raw joins them as they are" in printed
    assert printed.count("Reading ") == 1

    tiny.train(script, max_steps=1, merge=True, **options)
    for folder in ("out", "out/merged"):
        saved = transformers.AutoTokenizer.from_pretrained(folder)
        for content in ("the?", [{"type": "text", "text": "the?"}]):
            assert (
                saved.apply_chat_template([turn("user", content)], tokenize=False, add_generation_prompt=True) == prompt
            )
    assert "apply_chat_template" in Path("out/README.md").read_text()


@pytest.mark.parametrize(("prompt_end", "gap"), [("?", " "), ("?\n", ""), ("? Answer:", ""), ("=", ""), ("", "")])
def test_data_that_marks_its_border_or_continues_a_text_is_joined_as_it_is(bare, prompt_end, gap):
    texts = first_texts(train_sft, base=bare, data=pairs_file(prompt_end, gap))
    assert texts == (f"the{prompt_end}", f"{gap}good{STOP}")


def test_raw_an_adapter_without_a_template_and_a_reward_model_keep_the_plain_text(bare, sft):
    data = pairs_file()
    assert first_texts(train_dpo, base=bare, data=data, raw=True) == ("the?", f"good{STOP}")
    assert first_texts(train_dpo, base=bare, data=data, sft_adapter=sft, allow_other_base=True) == (
        "the?",
        f"good{STOP}",
    )
    assert "".join(first_texts(train_reward, base=bare, data=data)) == "the?good"


def test_a_tokenizer_that_adds_a_bos_gets_exactly_one(bare):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bare)
    tokenizer.bos_token = "<|im_start|>"
    tokenizer.add_bos_token = True
    chat = common.with_transcript(common.Chat(tokenizer))
    turns = [turn("system", "S"), turn("user", "q"), turn("assistant", "a"), turn("user", "Q")]
    expected = f"<|im_start|>System: S\n\nUser: q\n\nAssistant: a{STOP}\n\nUser: Q\n\nAssistant:"
    assert chat.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True) == expected


def test_a_labelled_run_resumes(bare):
    options = {"base": bare, "data": pairs_file(), "max_steps": 4, "lr": 1e-2}
    tiny.train(train_dpo, output="whole", **options)
    tiny.interrupted(train_dpo, 2, **options)
    tiny.train(train_dpo, **options)
    tiny.assert_same_run("out", "whole")


@pytest.mark.parametrize(("first_gap", "later_gap"), [("", " "), (" ", "")])
def test_a_run_keeps_its_choice_when_its_data_changes(bare, first_gap, later_gap):
    options = {"base": bare, "max_steps": 4, "lr": 1e-2}
    tiny.interrupted(train_dpo, 2, data=pairs_file(gap=first_gap), **options)
    tiny.train(train_dpo, data=pairs_file(gap=later_gap), allow_other_data=True, **options)
    assert Path("out/chat_template.jinja").exists() == (first_gap == "")


def test_a_model_that_is_only_evaluated_gets_no_template(bare):
    outcome = train_sft.main(tiny.flags(base=bare, data=pairs_file(), eval_only=True))
    assert outcome.examples[0]["prompt"] == "the?"


def test_answers_to_one_prompt_may_lie_far_apart(bare):
    rows = [
        {"prompt": f"cat {n}?", "response": word, "score": len(word)} for word in ("good", "bad") for n in range(110)
    ]
    prompt, _ = first_texts(train_dpo, base=bare, data=tiny.write_jsonl("rows.jsonl", rows))
    assert prompt == "User: cat 0?\n\nAssistant:"


@pytest.mark.parametrize(("options", "weight"), [({}, 2), ({"raw": True}, 1), ({"loss": "simpo"}, 0)])
def test_dpo_holds_the_answers_of_a_newly_labelled_base_harder(bare, options, weight):
    job = train_dpo.prepare(train_dpo.RECIPE.parse(tiny.flags(base=bare, data=pairs_file(), **options)))
    assert job.options[train_dpo.DpoOptions].hold_weight == weight


def test_a_reward_gets_the_answer_without_the_labels_space(bare):
    Path("labels.jinja").write_text(common.TRANSCRIPT)
    Path("mine.py").write_text("def f(completions):\n    return [0.0] * len(completions)\n")
    options = {"base": bare, "data": pairs_file(), "chat_template": "labels.jinja", "reward_function": "mine.py:f"}
    seen = tiny.scene(train_grpo, trained=False, max_new_tokens=4, **options)
    ids = np.array(seen.job.chat.encode_one(f" good{STOP}"))
    assert seen.rollouts.sample_of(seen.job.items[0], ids).text == "good"
