"""One template for training and serving: extended where it lacks a place, and saved."""

import json
import random
import re
from pathlib import Path

import pytest
import tiny
import transformers
import trl
from chats import END, ONE, A, Q, items_of, taught, turn, with_template

import common
import train_sft

TEMPLATES = sorted(
    path.stem
    for path in Path(trl.__file__).with_name("chat_templates").glob("*.jinja")
    if not path.stem.endswith("_training")
)
FIELDS = {"type": "object", "properties": {"city": {"type": "string", "description": "where"}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "lookup", "description": "Finds weather", "parameters": FIELDS}}


def call(city, number=0):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": "lookup", "arguments": {"city": city}}}


def random_conversation(generator):
    """Every text in it is a word of its own, such as zq7z."""
    words = (f"zq{number}z" for number in range(1000))

    def answer(content, **extras):
        thought = {"reasoning_content": next(words)} if generator.random() < 0.4 else {}
        return turn("assistant", content, **thought, **extras)

    has_tools = generator.random() < 0.6
    turns = [turn("system", next(words))] if generator.random() < 0.5 else []
    for _ in range(generator.randint(1, 2)):
        turns.append(turn("user", next(words)))
        for _ in range(generator.randint(0, 2) if has_tools else 0):
            calls = [call(next(words), number) for number in range(generator.choice([1, 1, 2]))]
            turns.append(answer(generator.choice(["", next(words)]), tool_calls=calls))
            turns += [turn("tool", next(words), tool_call_id=each["id"], name="lookup") for each in calls]
        turns.append(answer(next(words)))
    return {"messages": turns} | ({"tools": [TOOL]} if has_tools else {})


@pytest.mark.parametrize("name", TEMPLATES)
def test_prompts_are_those_of_the_saved_tokenizer_and_nothing_is_lost_uncounted(name, monkeypatch):
    monkeypatch.setattr(common, "NAMED_RECORDS", 99)
    records = [random_conversation(random.Random(seed)) for seed in range(10)]
    tokenizer = with_template(name)
    try:
        chat = common.Chat(tokenizer)
    except common.UserError as error:
        assert re.search("idefics|llava|smolvlm", name), error  # these take content only as typed parts
        return
    options = {"max_length": 16384, "max_prompt_length": 16000}
    options = common.DataOptions(data=(tiny.write_jsonl("a.jsonl", records),), export_data=None, **options)
    reader = common.Reader(options, "--data", chat, common.DataKind.DEMONSTRATIONS)
    encoder = common.Encoder(options, chat, common.DataKind.DEMONSTRATIONS)
    chunk = encoder.encode(list(reader))
    chat.extend_template(chunk.parts)
    tokenizer.save_pretrained("saved")
    saved = transformers.AutoTokenizer.from_pretrained("saved")

    assert len(chunk.records) >= 6, chunk.notes.records
    counted = {number for note, numbers in chunk.notes.records.items() if "leaves out" in note for number in numbers}
    assert len(counted) <= 4, chunk.notes.records
    for number, packed, _ in chunk.records:
        turns, tools = records[number - 1]["messages"], records[number - 1].get("tools")
        stretches = [stretch for each in packed for stretch in stretches_of(common.pickle.loads(each.pickled))]
        answers = [index for index, each in enumerate(turns) if each["role"] == "assistant"]
        for index, (prompt, answer) in zip(answers, stretches, strict=True):
            served = saved.apply_chat_template(turns[:index], tools=tools, add_generation_prompt=True, tokenize=False)
            assert common.EMPTY_THOUGHT.fullmatch(saved.decode(prompt).removeprefix(served) or "</think>")
            if saved.decode(prompt) == served:
                assert prompt == saved.encode(served, add_special_tokens=False)
            if number not in counted:
                assert set(re.findall(r"zq\d+z", json.dumps(turns[index]))) <= set(words_in(saved.decode(answer)))
                assert {each["content"] for each in turns[:index]} - {""} <= set(words_in(served))
                assert not tools or "Finds weather" in served


def words_in(text):
    return re.findall(r"zq\d+z", text)


def stretches_of(item):
    """The ids of each trained stretch, with all that come before it."""
    ids = [*item.example.prompt.tolist(), *item.example.answers[0].tolist()]
    mask = [0] * len(item.example.prompt) + [*item.loss_mask, 0]
    edges = [at for at in range(1, len(mask)) if mask[at] != mask[at - 1]]
    return [(ids[:start], ids[start:end]) for start, end in common.chunked(edges, 2)]


@pytest.mark.parametrize("name", ["smollm2", "gemma", "gemma4", "gemma4_v10", "llama3_1", "qwen3_5_nothink"])
def test_a_thought_is_trained_with_any_template(name):
    ((_, answer),) = taught([{"messages": [Q, A | {"reasoning_content": "7 times 13"}]}], with_template(name))
    assert "7 times 13" in answer.partition("A")[0]


def test_the_result_has_the_extended_template_and_its_card_the_parsers(base, capsys):
    turns = [Q, turn("assistant", "", tool_calls=[call("Oslo")], reasoning_content="why"), turn("tool", "sunny"), A]
    data = tiny.write_jsonl("a.jsonl", [{"messages": turns, "tools": [TOOL]}])
    tiny.train(train_sft, base=base, data=data, max_steps=1, merge=True)
    assert "no place for thoughts or tools" in capsys.readouterr().out
    expected = (
        f"<|im_start|>system\nYou can call these tools:\n<tools>\n{json.dumps(TOOL)}\n</tools>{END}{ONE}"
        "<think>\nwhy\n</think>\n\n"
        f'<tool_call>\n{{"name": "lookup", "arguments": {{"city": "Oslo"}}}}\n</tool_call>{END}'
    )
    for folder in ("out", "out/merged", "out/checkpoint-1"):
        saved = transformers.AutoTokenizer.from_pretrained(folder)
        assert saved.apply_chat_template(turns[:2], tools=[TOOL], tokenize=False) == expected
        assert saved.apply_chat_template([Q], add_generation_prompt=True, tokenize=False) == ONE
    assert "--tool-call-parser hermes --reasoning-parser" in Path("out/README.md").read_text()

    tiny.train(train_sft, base=base, data=data, max_steps=1, adapter="out", output="further")
    assert Path("further/chat_template.jinja").read_text() == Path("out/chat_template.jinja").read_text()


def test_plain_data_leaves_the_template_as_it_is(base, pairs):
    tiny.train(train_sft, base=base, data=pairs, max_steps=1)
    assert Path("out/chat_template.jinja").read_text() == tiny.tokenizer().chat_template
    assert "parser" not in Path("out/README.md").read_text()


@pytest.mark.parametrize("start", ["\n", "  ", "  {% set a = 1 %}\n", ""])
def test_an_extension_changes_nothing_for_a_conversation_that_does_not_need_it(start):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = start + tokenizer.chat_template
    before = tokenizer.apply_chat_template([Q, A], tokenize=False)
    common.Chat(tokenizer).extend_template([common.TOOLS, common.THOUGHTS])
    assert tokenizer.apply_chat_template([Q, A], tokenize=False) == before


def test_an_extension_takes_content_as_servers_give_it():
    tokenizer = with_template("gemma3")
    items_of([{"messages": [turn("system", "S"), Q, A], "tools": [TOOL]}], tokenizer, common.DataKind.DEMONSTRATIONS)
    turns = [turn("system", "S"), Q, turn("assistant", "", tool_calls=[call("Oslo")]), turn("tool", "sunny")]
    as_parts = [
        each | {"content": [{"type": "text", "text": each["content"]}] if each["content"] else None} for each in turns
    ]
    first, second = (tokenizer.apply_chat_template(each, tools=[TOOL], tokenize=False) for each in (turns, as_parts))
    assert first == second
    assert "<tool_response>\nsunny" in first


def test_a_calls_thought_reaches_a_template_that_takes_arguments_as_text():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{% for turn in messages %}{{ turn.reasoning_content }}{{ turn.content }}"
        "{% for call in turn.tool_calls or [] %}{{ ' with ' + call.function.arguments }}{% endfor %}{% endfor %}"
    )
    common.Chat(tokenizer).extend_template([common.TOOLS, common.THOUGHTS])
    calling = turn("assistant", "", tool_calls=[call("Oslo")], reasoning_content="I need the weather")
    rendered = tokenizer.apply_chat_template([Q, calling], tools=[TOOL], tokenize=False)
    assert rendered.endswith('I need the weather with {"city": "Oslo"}')


def test_what_a_template_still_leaves_out_is_counted(capsys):
    turns = [Q, turn("assistant", "Checking.", tool_calls=[call("Oslo")])]
    taught([{"messages": turns, "tools": [TOOL]}], with_template("llama3_1"))
    assert "leaves out the text beside a tool call: 1 (record 1)" in capsys.readouterr().out


def test_tools_beside_an_input_of_messages_are_shown_as_those_inside_it_are():
    answers = {"preferred_output": [A], "non_preferred_output": [turn("assistant", "No.")]}
    records = [{"input": {"messages": [Q], "tools": [TOOL]}}, {"input": {"messages": [Q]}, "tools": [TOOL]}]
    tokenizer = with_template("qwen3")
    for record in records:
        (item,) = items_of([record | answers], tokenizer, common.DataKind.PAIRS)
        assert "Finds weather" in tokenizer.decode(item.example.prompt)


def test_tools_without_any_template_are_refused():
    with pytest.raises(common.UserError, match="tools, which need a chat template"):
        taught([{"messages": [Q, A], "tools": [TOOL]}], raw=True)


def test_a_records_own_template_options_apply(capsys):
    options = [{"enable_thinking": False}, {"enable_thinking": True}, '{"enable_thinking": false, "mood": 1}']
    records = [{"messages": [Q, A], "chat_template_kwargs": each} for each in options]
    prompts = [prompt for prompt, _ in taught(records, with_template("smollm3"))]
    assert [re.search(r"Reasoning Mode: (\S+)", prompt)[1] for prompt in prompts] == [
        "/no_think",
        "/think",
        "/no_think",
    ]
    assert "has no option `mood`: 1 (record 3)" in capsys.readouterr().out


def test_a_token_that_the_user_added_is_trained_and_reaches_rewards():
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<answer>", "<|box|>"]}, False)
    (item,) = items_of(
        [{"prompt": "In <answer>", "completion": "<answer>7<|box|>"}], tokenizer, common.DataKind.DEMONSTRATIONS
    )
    prompt, (answer,) = item.example
    assert tokenizer.convert_ids_to_tokens(answer.tolist()) == ["<answer>", "7", "<|box|>", "<|im_end|>"]
    assert prompt.tolist() == tokenizer.encode(ONE.replace("Q", "In <answer>"))
    assert common.Chat(tokenizer).decode_after(prompt, answer) == "<answer>7<|box|>"


@pytest.mark.parametrize("name", ["glm4moe", "glm4_7", "glm5"])
def test_glms_turns_end_with_the_token_that_opens_the_next(name):
    tokenizer = with_template(name, "<|user|>", "<|assistant|>", "<|observation|>", "<|system|>")
    turns = [Q, turn("assistant", "", tool_calls=[call("Oslo")]), turn("tool", "sunny"), A]
    (_, calling), (_, answering) = taught([{"messages": turns, "tools": [TOOL]}], tokenizer)
    assert calling.endswith("</tool_call><|observation|>")
    assert answering.endswith("A<|user|>")
    assert set(tokenizer.convert_tokens_to_ids(["<|user|>", "<|observation|>"])) <= common.Chat(tokenizer).ending_ids


@pytest.mark.parametrize("system", ["", "<|system|>\nS<|end|>\n"])
def test_an_answer_to_a_rendered_prompt_gets_the_end_of_turn_also_after_a_system_tag(system):
    tokenizer = with_template("phi3", "<|user|>", "<|assistant|>", "<|end|>", "<|system|>")
    record = {"prompt": f"{system}<|user|>\nQ<|end|>\n<|assistant|>\n", "completion": "A"}
    ((_, answer),) = taught([record], tokenizer)
    assert answer.startswith("A<|end|>")
