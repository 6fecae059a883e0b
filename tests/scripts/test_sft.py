"""train_sft.py: which tokens are taught, and its loss against TRL's."""

import json
from pathlib import Path

import datasets
import pytest
import tiny
import torch
import trl
from chats import ANSWERS, EARLIER, END, ONE, STOP, TWO, A, Q, hold_out, items_of, taught, turn, with_template
from references import own_log_probs

import common
import train_sft

BOTH = [(ONE.replace("Q", "q"), "a" + STOP), (TWO, "A" + STOP)]
SHAREGPT = [{"from": {"user": "human"}.get(t["role"], "gpt"), "value": t["content"]} for t in [*EARLIER, Q, A]]
LAYOUTS = {
    "messages": ({"messages": [*EARLIER, Q, A, Q]}, BOTH),
    "ShareGPT": ({"conversations": SHAREGPT}, BOTH),
    "a prompt beside the messages": ({"prompt": "q", "messages": [*EARLIER, Q, A]}, BOTH),
    "a repeated question": ({"prompt": [*EARLIER, Q], "completion": [Q, A]}, BOTH[1:]),
    "a worked solution": ({"problem": "Q", "solution": "A", "answer": "4"}, [(ONE, "A" + STOP)]),
    "a number": ({"prompt": "Q", "answer": 3.5}, [(ONE, "3.5" + STOP)]),
    "scores": ({"prompt": "Q", "output": '["B", "A"]', "scores": "[1, 5]"}, [(ONE, "A" + STOP)]),
    "context": ({"context": "C", "messages": [*EARLIER, Q, A]}, [(p.replace("\nq", "\nC\n\nq"), a) for p, a in BOTH]),
    "weights": ({"messages": [EARLIER[0], EARLIER[1] | {"weight": 0}, Q, A]}, BOTH[1:]),
    "Alpaca": ({"instruction": "Q", "input": "", "output": "A", "history": [["q", "a"]]}, BOTH),
    "completion": ({"prompt": [*EARLIER, Q], "completion": [A]}, BOTH[1:]),
    "pair": ({"prompt": [*EARLIER, Q], **ANSWERS}, BOTH[1:]),
    "a list as the answer": ({"prompt": "Q", "output": "[1, 2]"}, [(ONE, "[1, 2]" + STOP)]),
    "text": ({"text": "the cat sat"}, [("the", " cat sat" + STOP)]),
    **{name: ({"prompt": "Q", name: "A"}, [(ONE, "A" + STOP)]) for name in ("response", "answer", "output")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_assistants_turns_are_taught(base, layout):
    record, expected = LAYOUTS[layout]
    assert taught([record]) == expected
    train_sft.main(["--base", base, "--data", "data.jsonl", "--export-data", "clean.jsonl"])
    assert taught("clean.jsonl") == expected


def test_turns_share_a_sequence_unless_the_template_rewrites_them():
    turns = [Q, turn("assistant", "<think>\nwhy\n</think>\n\na"), Q, turn("assistant", "<think>\nso\n</think>\n\nA")]
    assert len(items_of([{"messages": turns}], data_kind=common.DataKind.DEMONSTRATIONS)) == 1
    tokenizer = with_template("qwen3")
    prompts = [tokenizer.apply_chat_template(turns[:n], add_generation_prompt=True, tokenize=False) for n in (1, 3)]
    assert "why" not in prompts[1]
    assert taught([{"messages": turns}], tokenizer) == [
        (p, t["content"] + STOP) for p, t in zip(prompts, turns[1::2], strict=True)
    ]


def test_a_long_conversation_or_text_loses_no_turn(capsys):
    turns = [turn(role, f"the cat {n}") for n in range(300) for role in ("user", "assistant")]
    stretches = taught([{"messages": [turn("system", "S"), *turns]}], max_length=128)
    assert [answer for _, answer in stretches] == [f"the cat {n}{STOP}" for n in range(300)]
    assert all(prompt.startswith(f"<|im_start|>system\nS{END}") for prompt, _ in stretches)
    assert "late turns see only the turns before them that fit: 1" in capsys.readouterr().out
    assert "".join(part for _, part in taught([{"text": "the" + " cat" * 300}], max_length=128)) == " cat" * 300 + STOP


def test_losses_and_gradients_equal_trls(base, sft, monkeypatch):
    records = [
        {"messages": a["prompt"] + a["chosen"] + b["prompt"] + b["chosen"]}
        for a, b in common.chunked(tiny.random_pairs(24), 2)
    ]
    gradients, data = tiny.spy_on_gradients(monkeypatch), tiny.write_jsonl("chats.jsonl", records)
    options = {"adapter": sft, "eval_fraction": 0, "lr": 2e-3, "warmup": 0, "batch_size": 4, "micro_batch_tokens": 150}
    tiny.train(train_sft, base=base, data=data, **options)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        "<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    )
    trainer = trl.SFTTrainer(
        tiny.trainable(base, sft),
        args=trl.SFTConfig(**tiny.trl_settings(3), assistant_only_loss=True),
        train_dataset=datasets.Dataset.from_list(tiny.in_our_order(records)),
        processing_class=tokenizer,
    )
    assert tiny.column("loss") == pytest.approx(tiny.trl_losses(trainer), rel=1e-4)
    for step in range(3):
        tiny.assert_close(gradients[step], gradients[3 + step], 1e-3)


def test_an_untrained_end_of_turn_is_learned():
    """Rows that were never trained are alike, so no change before the head can tell them apart."""
    base, tokenizer = tiny.save_model("base"), tiny.tokenizer()
    model = tiny.load(base)
    model.lm_head.weight.data[[0, 1, 2, *range(300, 320)]] = 0
    model.save_pretrained(base)
    Path("t.jinja").write_text(tokenizer.chat_template)
    data = tiny.write_jsonl(
        "a.jsonl", [{"prompt": pair["prompt"], "completion": "good"} for pair in tiny.random_pairs(40)]
    )
    tiny.train(train_sft, base=base, data=data, chat_template="t.jinja", epochs=8)
    ids = tokenizer.encode(ONE.replace("Q", "the dog sat") + "good")
    with torch.no_grad():
        assert own_log_probs(tiny.load(base, "out"), [(ids, [[2]])]).exp() > 0.8


def test_a_full_finetune_is_the_trained_model(base, pairs):
    last = tiny.train(train_sft, base=base, data=pairs, full_finetune=True, lr=1e-3, eval_fraction=0.2)[-1]
    held_out = hold_out(items_of(pairs, data_kind=common.DataKind.DEMONSTRATIONS), 0.2)[1]
    for name, folder in (("eval_loss_start", base), ("eval_loss", "out")):
        expected = -own_log_probs(tiny.load(folder), [item.example for item in held_out]).mean().item()
        assert last[name] == pytest.approx(expected, rel=1e-4)
    assert last["eval_loss"] < 0.95 * last["eval_loss_start"]
    assert "model.safetensors" in json.loads(Path("out/run.json").read_text())["files"]


@pytest.mark.parametrize("label", [False, -1.0, "thumbs-down", "incorrect"])
def test_an_answer_that_is_labelled_bad_is_not_taught(label):
    bad = [
        {"messages": [Q, EARLIER[1]], "label": label},
        {"prompt": "Q", "completion": "B", "label": label, "score": 1},
    ]
    assert taught([*bad, {"messages": [Q, A], "label": True}]) == [(ONE, "A" + STOP)]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "olmo3_think"])
def test_thoughts_in_their_own_key_and_tool_calls_are_taught(name):
    call = turn("assistant", None, function_call={"name": "lookup", "arguments": "{}"})
    ((prompt, answer),) = taught([{"messages": [Q, A | {"thinking": "why"}]}], with_template(name))
    assert "why" in answer
    assert "<think>\nwhy\n</think>\n\nA" in prompt + answer or "<think>why\n</think>\n\nA" in prompt + answer
    assert "lookup" in taught([{"messages": [Q, call]}], with_template(name))[0][1]


@pytest.mark.parametrize("content", [None, "Checking."])
@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3", '<tool_call>\n{"name": "lookup", "arguments": {"city": "Oslo"}}\n</tool_call>'),
        ("deepseekv3", 'lookup\n```json\n{"city": "Oslo"}\n```'),  # takes arguments only as text
        ("gemma4_v10", '<|tool_call>call:lookup{city:<|"|>Oslo<|"|>}<tool_call|>'),  # puts content after the call
        *[  # these mention tools or calls, and leave them out
            (name, '{"name": "lookup", "arguments": {"city": "Oslo"}}')
            for name in ("deepseekv3_v3", "mistral_v2", "phi4_mini")
        ],
    ],
)
def test_no_template_loses_a_tool_its_call_or_its_result(name, written, content):
    fields = {"type": "object", "properties": {"city": {"type": "string", "description": "where"}}}
    tool = {"type": "function", "function": {"name": "lookup", "description": "Finds weather", "parameters": fields}}
    call = {"id": "abc123xyz", "type": "function", "function": {"name": "lookup", "arguments": '{"city": "Oslo"}'}}
    turns = [Q, turn("assistant", content, tool_calls=[call]), turn("tool", "sunny", tool_call_id=call["id"]), A]
    (first_prompt, calling), (last_prompt, _) = taught([{"messages": turns, "tools": [tool]}], with_template(name))
    assert "Finds weather" in first_prompt
    assert calling.lstrip().startswith(content or "")
    assert written in calling
    assert "sunny" in last_prompt.partition(written)[2]


def test_chats_that_open_with_a_greeting_are_held_out_one_by_one():
    def chat(*questions):
        return {"messages": [part for question in questions for part in (turn("user", question), A)]}

    long = [f"What do you know of the number {n}?" for n in range(50)]
    records = [chat("Hi", question) for question in long] + [chat(q, *["Why?"] * n) for q in long for n in (0, 1)]
    items = items_of(records, None, common.DataKind.DEMONSTRATIONS)
    assert len({item.key for item in items[:50]}) == len({item.key for item in items[50:]}) == 50
    assert items[50].key == items[51].key


def test_a_greeting_of_the_assistants_is_counted(capsys):
    assert len(taught([{"messages": [turn("system", "S"), EARLIER[1], Q, A]}])) == 1
    assert "before the first of the user's is not trained on: 1" in capsys.readouterr().out


def test_an_adapter_that_cannot_learn_a_new_end_of_turn_is_named(base, pairs, sft, capsys):
    template = tiny.ROOT / "examples/chatml.jinja"
    train_sft.main(tiny.flags(base=base, data=pairs, adapter=sft, chat_template=template, dry_run=True))
    assert "--adapter doesn't cover lm_head" in capsys.readouterr().out


def test_lists_of_questions_and_replies_are_turns():
    replies = {"response_a": '["x", "y"]', "response_b": '["a", "A"]', "winner_model_a": 0, "winner_model_b": 1}
    records = [{"prompt": '["q", "Q"]', **replies}]
    assert taught(records) == BOTH
    (item,) = items_of(records, None, common.DataKind.TASKS)
    assert tiny.tokenizer().decode(item.example.prompt) == BOTH[0][0]


@pytest.mark.parametrize(
    ("record", "data_kind"),
    [
        ({"text": "A", "role": "assistant"}, common.DataKind.DEMONSTRATIONS),
        ({"text": "A", "role": "assistant"}, common.DataKind.PROMPTS),
        ({"prompt": "Q", "text": "A"}, common.DataKind.DEMONSTRATIONS),
    ],
)
def test_text_that_is_part_of_an_exchange_is_not_taken_alone(record, data_kind):
    with pytest.raises(common.UserError, match="Name yours with --columns"):
        items_of([record], None, data_kind)


def test_a_question_beside_one_instruction_is_not_left_unread():
    records = [{"instruction": "Answer it", "question": f"Q{n}", "answer": "A"} for n in range(2)]
    with pytest.raises(common.UserError, match="--columns input=question"):
        taught(records)
    assert taught(records, columns="input=question")[1][0] == ONE.replace("Q", "Answer it\n\nQ1")
    assert len(taught(records, columns="question=")) == 2


def test_the_best_of_scored_answers_is_not_called_the_first(capsys):
    completions = [{"response": "B", "score": 1}, {"response": "A", "score": 5}]
    assert taught([{"instruction": "Q", "completions": completions}]) == [(ONE, "A" + STOP)]
    assert "the first is taken" not in capsys.readouterr().out


def test_a_record_without_an_answer_or_a_first_prompt_is_dropped(base, capsys):
    def conversation(*texts):
        return {"messages": [{"role": ["user", "assistant"][at % 2], "content": text} for at, text in enumerate(texts)]}

    good = {"prompt": "the cat", "completion": "sat"}
    for records in ([good, good | {"completion": []}], [conversation("the", "cat"), conversation("", "a", "q", "b")]):
        train_sft.main(tiny.flags(base=base, data=tiny.write_jsonl("data.jsonl", records), raw=True, dry_run=True))
        assert "kept 1 of 2 records" in capsys.readouterr().out
