"""Everything that a record says has its effect, or is named."""

import json
from pathlib import Path

import datasets
import pytest
import tiny
import trl
from chats import ANSWERS, END, ONE, STOP, A, Q, chatml, items_of, read, taught, turn, with_template

import common
import train_grpo
import train_reward

SCHEMA = {"properties": {"lamp": {"type": "integer"}, "tint": {"type": ["string", "null"], "default": None}}}
TOOL = {"type": "function", "function": {"name": "paint", "parameters": SCHEMA}}


@pytest.mark.parametrize(
    "mark", [{"loss": False}, {"loss_weight": 0.0}, {"train": False}, {"weight": 0}, {"Training": "false"}]
)
def test_a_turn_that_is_marked_as_untrained_is_only_context(mark, capsys):
    (key,) = mark
    turns = [Q | mark, turn("assistant", "wrong") | mark, Q, A | {key: 1}]
    assert taught([{"messages": turns}]) == [(chatml(("user", "Q"), ("assistant", "wrong"), ("user", "Q")), "A" + STOP)]
    assert "not read" not in capsys.readouterr().out


def test_any_other_key_of_a_message_is_named(capsys):
    taught([{"messages": [Q, A]}, {"messages": json.dumps([Q | {"name": "Ada"}, A | {"weight": 0.5, "score": 3}])}])
    printed = capsys.readouterr().out
    assert all(f"a message's `{key}` is not read: 1 (record 2)" in printed for key in ("name", "weight", "score"))


@pytest.mark.parametrize("container", ["jsonl", "text in parquet"])
def test_real_nulls_and_a_results_name_are_kept(container):
    arguments = {"lamp": 2, "tint": None}
    calling = turn("assistant", "", tool_calls=[{"function": {"name": "paint", "arguments": arguments}, "id": None}])
    record = {"messages": [Q, calling, turn("tool", "ok", name="paint"), A], "tools": [TOOL]}
    datasets.Dataset.from_list([{name: json.dumps(cell) for name, cell in record.items()}]).to_parquet("a.parquet")
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.name or '' }}{% endfor %}" + tokenizer.chat_template
    (prompt, call), (last_prompt, _) = taught([record] if container == "jsonl" else "a.parquet", tokenizer)
    assert json.dumps(TOOL) in prompt
    assert json.dumps(arguments) in call
    assert last_prompt.startswith("paint<|im_start|>")


def test_the_nulls_that_a_table_padded_json_with_are_removed():
    tool = {"name": "paint", "parameters": {"properties": {"lamp": {"type": "integer"}, "city": None}}}
    calling = turn("assistant", "", tool_calls=[{"name": "paint", "arguments": {"lamp": 2, "city": None}}])
    ((prompt, call),) = taught([{"messages": [Q, calling], "tools": [tool]}])
    assert "city" not in prompt + call


CALL = {"name": "paint", "arguments": {"lamp": 1}}
TYPED = {
    "LLaMA-Factory": [
        turn("assistant", [{"type": "reasoning", "value": "why"}, {"type": "tool_call", "value": json.dumps(CALL)}]),
        turn("tool", [{"type": "text", "value": "ok"}]),
    ],
    "Anthropic": [
        turn(
            "assistant",
            [{"type": "thinking", "thinking": "why"}, {"type": "tool_use", "name": "paint", "input": {"lamp": 1}}],
        ),
        turn("user", [{"type": "tool_result", "content": "ok"}]),
    ],
}


@pytest.mark.parametrize("form", TYPED)
def test_typed_parts_read_as_their_keys_do(form):
    keyed = [turn("assistant", "", reasoning_content="why", tool_calls=[CALL]), turn("tool", "ok")]
    typed, expected = (taught([{"messages": [Q, *turns, A]}], with_template("qwen3")) for turns in (TYPED[form], keyed))
    assert typed == expected
    assert typed[0][1] == f"<think>\nwhy\n</think>\n\n<tool_call>\n{json.dumps(CALL)}\n</tool_call>{STOP}"


def test_a_pairs_margin_enters_the_reward_loss_as_in_trl(base, reward_adapter):
    records = [pair | {"margin": index % 4 * 1.5} for index, pair in enumerate(tiny.random_pairs(12))]
    options = {"adapter": reward_adapter, "eval_fraction": 0, "lr": 2e-3, "warmup": 0, "show_samples": None}
    tiny.train(train_reward, base=base, data=tiny.write_jsonl("a.jsonl", records), **options)
    trainer = trl.RewardTrainer(
        tiny.trainable(base, reward_adapter, auto=tiny.CLASSIFIER, num_labels=1),
        args=trl.RewardConfig(**tiny.trl_settings(3), center_rewards_coefficient=0.01),
        train_dataset=datasets.Dataset.from_list(tiny.in_our_order(records)),
        processing_class=tiny.tokenizer(),
    )
    assert tiny.column("loss") == pytest.approx(tiny.trl_losses(trainer), rel=1e-3)


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "gemma3"])
def test_a_response_goes_on_from_a_prefill(name):
    tokenizer, prompt = with_template(name), [Q, turn("assistant", "Step 1:")]
    (item,) = items_of([{"prompt": prompt}], tokenizer, common.DataKind.TASKS)
    expected = tokenizer.apply_chat_template(prompt, continue_final_message=True, tokenize=False)
    assert tokenizer.decode(item.example.prompt) == expected


def test_a_reward_gets_the_prefill_in_its_prompt_as_in_trl(base):
    prompt = [Q, turn("assistant", "Step 1:")]
    Path("r.py").write_text(f"def f(prompts, completions): return [float(each == {prompt}) for each in prompts]")
    data = tiny.write_jsonl("a.jsonl", [{"prompt": prompt}])
    (line,) = tiny.train(train_grpo, base=base, data=data, reward_function="r.py:f", max_steps=1, max_new_tokens=2)
    assert line["reward"] == 1


@pytest.mark.parametrize("column", ["instruction", "question"])
@pytest.mark.parametrize("data_kind", [common.DataKind.DEMONSTRATIONS, common.DataKind.PROMPTS, common.DataKind.SCORED])
def test_a_long_input_is_cut_and_its_instruction_stays(column, data_kind):
    record = {column: "Name the last word.", "input": "the cat sat " * 200 + "hill", **ANSWERS}
    (item,) = items_of([record], None, data_kind, max_length=80, max_prompt_length=60)
    prompt = tiny.tokenizer().decode(item.example.prompt)
    assert prompt.startswith("<|im_start|>user\nName the last word.\n\n")
    assert f"the cat sat hill{END}" in prompt


def test_spaces_around_a_role_change_nothing():
    assert taught([{"messages": [turn(" User ", "Q"), turn("assistant\t", "A")]}]) == [(ONE, "A" + STOP)]


def test_a_space_after_each_comma_belongs_to_the_separator():
    Path("spaced.csv").write_text('chosen, prompt, rejected\nA, "Q, then", B\n')
    assert read("spaced.csv") == [[chatml(("user", "Q, then")), "A" + END, "B" + END]]
    Path("plain.csv").write_text("prompt,chosen,rejected\nthe cat, sat, ran\n")
    assert read("plain.csv", raw=True) == [["the cat", " sat" + STOP, " ran" + STOP]]


def test_a_folder_with_an_unrelated_state_file_is_read_as_files():
    Path("folder").mkdir()
    Path("folder/state.json").write_text('{"page": 3}')
    tiny.write_jsonl("folder/train.jsonl", [{"prompt": "Q", **ANSWERS}])
    assert read("folder") == [[ONE, f"A{END}", f"B{END}"]]
