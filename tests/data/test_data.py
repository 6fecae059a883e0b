"""From files as people save them to the exact text that the model sees."""

import argparse
import csv
import gzip
import itertools
import json
import random
from pathlib import Path

import datasets
import pytest
import tiny
import tokenizers
import transformers
from chats import (
    ANSWERS,
    EARLIER,
    END,
    ONE,
    OPEN,
    SYSTEM,
    TWO,
    A,
    B,
    Q,
    chatml,
    encode,
    hold_out,
    items_of,
    read,
    turn,
    with_template,
)

import common
import train_dpo
import train_ppo

DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"


TRANSCRIPT = "\n\nHuman: q\n\nAssistant: a\n\nHuman: Q\n\nAssistant:"
LAYOUTS = {
    "strings": ({"prompt": "Q", **ANSWERS}, ONE),
    "lists": ({"prompt": [turn("system", "S"), Q], "chosen": [A], "rejected": [B]}, SYSTEM),
    "lists without a prompt": ({"chosen": [*EARLIER, Q, A], "rejected": [*EARLIER, Q, B]}, TWO),
    "repeated prompt": ({"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B]}, ONE),
    "repeated list": ({"prompt": [turn("system", "S"), Q], "chosen": [Q, A], "rejected": [Q, B]}, SYSTEM),
    "repeated last turn": ({"prompt": [*EARLIER, Q], "chosen": [Q, A], "rejected": [Q, B]}, TWO),
    "messages with the answer": ({"messages": [Q, A], "chosen": [Q, A], "rejected": [Q, B]}, ONE),
    "missing values": ({"prompt": "Q", "tools": float("nan"), "history": float("nan"), **ANSWERS}, ONE),
    "JSON as text": ({"prompt": '{"value": 3}', **ANSWERS}, chatml(("user", '{"value": 3}'))),
    "more turns": ({"prompt": "q", "chosen": [*EARLIER, Q, A], "rejected": [*EARLIER, Q, B]}, TWO),
    "continued turns": ({"prompt": "q", "chosen": [EARLIER[1], Q, A], "rejected": [EARLIER[1], Q, B]}, TWO),
    "transcript": ({"prompt": TRANSCRIPT, "chosen": " A", "rejected": " B"}, TWO),
    "whole transcripts": ({"chosen": TRANSCRIPT + " A", "rejected": TRANSCRIPT + " B"}, TWO),
    "repeated transcript": ({"prompt": TRANSCRIPT, "chosen": TRANSCRIPT + " A", "rejected": TRANSCRIPT + " B"}, TWO),
    "User: transcript": ({"prompt": "User: Q\nAssistant: ", **ANSWERS}, ONE),
    "quoted dialogue": (
        {"prompt": "User: a\nAssistant: b\nWho won?", **ANSWERS},
        chatml(("user", "User: a\nAssistant: b\nWho won?")),
    ),
    "ShareGPT": (
        {
            "conversations": [{"from": "system", "value": "S"}, {"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "B"},
        },
        SYSTEM,
    ),
    "ShareGPT with tools": (
        {
            "conversations": [
                {"from": "human", "value": "Q"},
                {"from": "function_call", "value": '{"name": "f", "arguments": {}}'},
                {"from": "observation", "value": "7"},
            ],
            "tools": '[{"name": "f"}]',
            **ANSWERS,
        },
        chatml(
            ("system", 'You can call these tools:\n<tools>\n{"name": "f"}\n</tools>'),
            ("user", "Q"),
            ("assistant", '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'),
            ("tool", "7"),
        ),
    ),
    "Orca": ({"system": "S", "question": "Q", **ANSWERS}, SYSTEM),
    "Orca with history": ({"system": "", "history": [["q", "a"]], "question": "Q", **ANSWERS}, TWO),
    "Alpaca": ({"instruction": "Q", "input": "I", "output": "x", **ANSWERS}, chatml(("user", "Q\n\nI"))),
    "ranked": ({"instruction": "Q", "input": "", "output": ["A", "B", "C"], "history": [["q", "a"]]}, TWO),
    "OpenAI": ({"input": {"messages": [Q], "tools": []}, "preferred_output": [A], "non_preferred_output": [B]}, ONE),
    "content parts": (
        {
            f"{side}_messages": [
                turn("user", [{"type": "text", "value": "Q"}]),
                turn("assistant", [{"type": "text", "text": text}]),
            ]
            for side, text in ANSWERS.items()
        },
        ONE,
    ),
    "lists as text": ({"prompt": json.dumps([Q]), "chosen": str([A]), "rejected": str([B])}, ONE),
    "rendered": ({"prompt": ONE, "chosen": "A<|im_end|>", "rejected": "B" + END}, ONE),
    "rendered whole": ({"chosen": ONE + "A" + END, "rejected": ONE + "B" + END}, ONE),
    "answers with an EOS": ({"prompt": "Q", "chosen": "A<|im_end|>", "rejected": "B"}, ONE),
    "odd column names": ({" Prompt": "Q", "CHOSEN ": "A", "Rejected": "B", "id": [1]}, ONE),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    record, prompt = LAYOUTS[layout]
    assert read([record]) == [[prompt, "A" + END, "B" + END]]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_exported_data_reads_the_same_and_serves_as_prompts(base, layout, capsys):
    record, prompt = LAYOUTS[layout]
    data = tiny.write_jsonl("given.jsonl", [record])
    train_dpo.main(["--base", base, "--data", data, "--export-data", "clean/train.jsonl"])
    assert read("clean/train.jsonl") == [[prompt, "A" + END, "B" + END]]
    train_ppo.main(["--base", base, "--data", data, "--dry-run"])
    assert f"\n{prompt}[[response]]" in capsys.readouterr().out


@pytest.mark.parametrize("record", [{"text": "Q"}, {"query": "Q"}, {"input": "Q", "output": 1}, {"messages": [Q, A]}])
def test_prompt_layouts(base, record, capsys):
    train_ppo.main(["--base", base, "--data", tiny.write_jsonl("data.jsonl", [record]), "--dry-run"])
    assert f"\n{ONE}[[response]]" in capsys.readouterr().out


def test_options_for_the_text():
    assert read([{"q": "Q", "A 1": "A", "b": "B"}], columns="prompt=q,chosen=a 1,rejected=B")[0][0] == ONE
    assert read([{"prompt": "Q", **ANSWERS}], columns="chosen=rejected,rejected=chosen")[0][1] == "B" + END
    assert read([{"prompt": "other", "q": "Q", **ANSWERS}], columns="question=q")[0][0] == ONE
    assert read([{"prompt": "Q", **ANSWERS}], system_prompt="S")[0][0] == SYSTEM
    assert read([LAYOUTS["transcript"][0]], raw=True) == [[TRANSCRIPT, " A<|im_end|>", " B<|im_end|>"]]
    continuations = [{"chosen": "the cat sat", "rejected": "the cat sang"}]
    assert read(continuations) == [["the cat", " sat<|im_end|>", " sang<|im_end|>"]]
    code = [{"prompt": "Q", "chosen": "    return 1", "rejected": "B"}]
    assert read(code)[0][1] == "    return 1" + END


TRICKY = [
    {"prompt": 'Größe, "in"\nzwei; Zeilen', "chosen": "007", "rejected": "NA"},
    {"prompt": "2024-01-02", "chosen": "null", "rejected": "1.50"},
]


def save(kind):
    name, lines = f"data.{kind}", "".join(json.dumps(record) + "\n\n" for record in TRICKY)
    if kind in ("csv", "tsv", "semicolons.csv"):
        with open(name, "w", newline="", encoding="utf-8-sig") as file:
            writer = csv.writer(file, delimiter={"csv": ",", "tsv": "\t"}.get(kind, ";"))
            writer.writerows(
                [["Prompt", " chosen", "rejected"], [], *(record.values() for record in TRICKY), ["", "", ""]]
            )
    elif kind == "jsonl.gz":
        Path(name).write_bytes(gzip.compress(lines.encode()))
    elif kind == "parquet":
        datasets.Dataset.from_list(TRICKY).to_parquet(name)
    elif kind == "saved":
        datasets.DatasetDict(train=datasets.Dataset.from_list(TRICKY)).save_to_disk(name)
    else:
        Path(name).write_text(json.dumps(TRICKY, indent=1) if kind == "json" else lines, "utf-8-sig", newline="\r\n")
    return name


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "tsv", "semicolons.csv", "jsonl.gz", "parquet", "saved"])
def test_containers_keep_text_as_it_is(kind):
    expected = [[chatml(("user", r["prompt"])), r["chosen"] + END, r["rejected"] + END] for r in TRICKY]
    assert read(save(kind)) == expected


def test_a_hub_name_is_loaded_with_its_config_and_split(monkeypatch):
    hub = {("someone/pairs", "small", "prefs"): datasets.Dataset.from_list([{"prompt": "Q", **ANSWERS}])}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config, split: hub[name, config, split])
    assert read("someone/pairs", data_config="small", split="prefs")[0][0] == ONE


def test_rows_that_cannot_teach_are_counted_and_named(capsys):
    good = {"prompt": "Q", **ANSWERS}
    changes = [{"chosen": " "}, {}, {"rejected": None}, {"rejected": "A"}, {"prompt": ""}, {"chosen": True}]
    changes += [{"chosen": [A, Q, A]}, {"prompt": "<|start_header_id|>user"}, {"chosen": "\ud83d"}]
    assert len(read([good | change for change in changes])) == 1
    printed = capsys.readouterr().out
    assert "kept 1 of 9 records" in printed
    assert "an empty answer: 2 (records 1, 3)" in printed
    for reason, number in (("identical answers", 4), ("no prompt", 5), ("a bool where text belongs", 6)):
        assert f"{reason}: 1 (record {number})" in printed


GOOD_LINE = json.dumps({"prompt": "Q", **ANSWERS}) + "\n"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", GOOD_LINE + "\n" + GOOD_LINE[:20], "a.jsonl: line 3"),
        ("a.json", '[\n{"prompt": "Q"},\n{"prompt": }]', "line 3"),
        ("a.jsonl", "", "expected records"),
        ("a.jsonl", GOOD_LINE.replace("B", "A"), "no usable record (dropped, identical answers)"),
        ("a.jsonl", '{"input": "Q", "output_1": "A", "output_2": "B", "label": 1}', "--labels from-1"),
        ("a.jsonl", '{"topic": "Q", "chosen": "A", "rejected": "B"}', "--columns prompt=NAME"),
        ("a.jsonl", '{"topic": "Q", "chosen": "It is A", "rejected": "It is B"}', "--columns prompt=NAME"),
        ("a.jsonl", '{"topic": ["Q"], "chosen": "It is A", "rejected": "It is B"}', "--columns prompt=NAME"),
        ("a.jsonl.gz", gzip.compress(GOOD_LINE.encode())[:10] + b"\xff" * 30, "a.jsonl.gz"),
        ("a.jsonl", GOOD_LINE.encode("utf-16"), "not UTF-8"),
        ("a.csv", "prompt,chosen,rejected\nQ,A,B\nQ, stray,A,B\n", "line 3 has 4 cells"),
        ("a.csv", 'prompt,chosen,rejected\n"Q,A,B\n', "Check the quotes"),
        ("a.tsv", 'prompt\tchosen\trejected\nQ\tA\t"cut o', "Check the quotes"),
        ("a.csv", "prompt,chosen,chosen\nQ,A,B\n", "repeats chosen"),
        ("a.jsonl.gz", gzip.compress(GOOD_LINE.encode())[:-9], "a.jsonl.gz"),
        ("a.parquet", "not Parquet", "a.parquet"),
        ("a.xlsx", "", "unknown kind of file"),
        ("a.jsonl", GOOD_LINE.replace("Q", "Q" * 4_000_001), "limit of 4,000,000"),
        ("a.json", "[" + GOOD_LINE.replace("Q", "Q" * 4_000_001) + "]", "limit of 4,000,000"),
        ("a.json", "[" * 100_000, "nested too deeply"),
    ],
    ids=itertools.count(),  # Contents make poor names: some are huge, and gzip's hold the time.
)
def test_unreadable_files_name_the_cause(base, name, content, words, capsys):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert words in tiny.refusal(train_dpo, capsys, base=base, data=name, dry_run=True)


def test_exporting_never_overwrites(base, pairs, capsys):
    before = Path(pairs).read_text()
    assert "Name a new file" in tiny.refusal(train_dpo, capsys, base=base, data=pairs, export_data=pairs)
    assert Path(pairs).read_text() == before


def test_a_prompt_that_most_records_share_is_not_held_out():
    records = [{"prompt": f"Q{min(index, 3)}", "chosen": f"A{index}", "rejected": "B"} for index in range(60)]
    assert len(hold_out(items_of(records), 0.7)[1]) == 3
    records = [record | {"prompt": f"Q{index % 2}"} for index, record in enumerate(records)]
    assert len(hold_out(items_of(records), 0.1)[1]) == 30  # there is no other


@pytest.mark.parametrize("data_kind", [common.DataKind.PAIRS, common.DataKind.TASKS, common.DataKind.DEMONSTRATIONS])
@pytest.mark.parametrize("column", ["problem", "query"])
def test_an_input_follows_its_question(column, data_kind):
    (item,) = items_of([{column: "Sort this", "input": "3 1 0", **ANSWERS}], None, data_kind)
    assert tiny.tokenizer().decode(item.example.prompt) == chatml(("user", "Sort this\n\n3 1 0"))


@pytest.mark.parametrize(("ours", "prompt"), [("input", "Q\n\nT"), ("context", "T\n\nQ")])
def test_a_column_that_is_named_as_an_addition_does_not_displace_the_prompt(ours, prompt):
    assert read([{"prompt": "Q", "page": "T", **ANSWERS}], columns=f"{ours}=page")[0][0] == chatml(("user", prompt))


def test_an_export_keeps_an_indentation(base):
    data = tiny.write_jsonl("code.jsonl", [{"prompt": "Q", "chosen": "    y = x\n    return y", "rejected": " pass"}])
    train_dpo.main(["--base", base, "--data", data, "--export-data", "clean.jsonl"])
    record = json.loads(Path("clean.jsonl").read_text())
    assert (record["chosen"][0]["content"], record["rejected"][0]["content"]) == ("    y = x\n    return y", "pass")


def test_held_out_prompts_are_not_trained_on():
    records = [{"prompt": f"Q{index % 20}", "chosen": f"A{index}", "rejected": "B"} for index in range(60)]
    trained, held_out = hold_out(items_of(records), 0.1)
    assert (len(trained), len(held_out)) == (54, 6)
    assert {item.key for item in trained}.isdisjoint(item.key for item in held_out)


@pytest.mark.parametrize(
    ("name", "specials", "empty_thought", "end"),
    [
        ("qwen3", [], "<think>\n\n</think>\n\n", END),
        ("qwen3_5_think", [], "\n</think>\n\n", END),
        ("qwen3_5_nothink", [], "", END),
        ("llama3", ["<|eot_id|>"], "", "<|eot_id|>"),
        ("deepseek_r1_distill", [DEEPSEEK_END], "\n</think>\n\n", DEEPSEEK_END),
    ],
)
def test_the_prompt_has_the_tokens_of_inference_and_any_empty_thought(name, specials, empty_thought, end):
    tokenizer, prompt = with_template(name, *specials), [turn("system", "S"), *EARLIER, Q]
    (pair,) = encode([{"prompt": prompt, **ANSWERS}], tokenizer)
    text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False) + empty_thought
    assert pair.prompt.tolist() == tokenizer.encode(text, add_special_tokens=False)
    assert tokenizer.decode(pair.answers[0]) == "A" + end


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
def test_an_answers_reasoning_is_kept_once(name):
    record = {"prompt": "Q", "chosen": "<think>\nwhy\n</think>\n\nA", "rejected": "B"}
    ((prompt, chosen, _),) = read([record], with_template(name))
    assert "<think>\nwhy\n</think>\n\nA" in prompt + chosen
    assert (prompt + chosen).count("<think>") == 1


def test_a_template_without_a_system_role_gets_it_in_the_first_turn():
    ((prompt, chosen, _),) = read([LAYOUTS["Orca"][0]], with_template("gemma", "<end_of_turn>"))
    assert prompt + chosen == "<bos><start_of_turn>user\nS\n\nQ<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"


@pytest.mark.parametrize("named", [False, True])
def test_a_template_that_knows_tools_renders_them_itself(named):
    tokenizer = with_template("qwen3")
    if named:
        plain = "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"
        tokenizer.chat_template = {"default": plain, "tool_use": tokenizer.chat_template}
    ((prompt, _, _),) = read([LAYOUTS["ShareGPT with tools"][0]], tokenizer)
    assert "You can call" not in prompt
    for part in ('<tools>\n{"name": "f"}', '<tool_call>\n{"name": "f", "arguments": {}}', "<tool_response>\n7"):
        assert part in prompt


@pytest.mark.parametrize("container", ["jsonl", "parquet"])
def test_tool_arguments_reach_the_template_as_they_were_given(container):
    def record(arguments):
        arguments = json.dumps(arguments) if container == "jsonl" else arguments
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"prompt": [Q], "chosen": [turn("assistant", "", tool_calls=[call])], "rejected": [B]}

    records = [record({"x": 1}), record({"y": "s"})]
    datasets.Dataset.from_list(records).to_parquet("data.parquet")
    first, second = read(records if container == "jsonl" else "data.parquet", with_template("qwen2_5"))
    assert '"arguments": {"x": 1}}' in first[1]
    assert '"arguments": {"y": "s"}}' in second[1]


def test_an_answer_keeps_the_space_before_it_where_a_template_moves_the_system_message():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}. {% endif %}"
        "{{ m.content }}[/INST]{% else %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    assert read([LAYOUTS["Orca"][0]], tokenizer) == [["[INST] S. Q[/INST]", " A<|im_end|>", " B<|im_end|>"]]


def test_short_and_long_thoughts_are_written_alike():
    record = {"prompt": "Q", "chosen": "<think>hm</think>A", "rejected": f"<think>{'hm' * 20}</think>B"}
    ((_, chosen, rejected),) = read([record], with_template("qwen3_6"))
    assert (chosen, rejected) == ("hm\n</think>\n\nA" + END, "hm" * 20 + "\n</think>\n\nB" + END)


@pytest.mark.parametrize("template", ["", "{% for m in messages %}{{ m.text }}{% endfor %}", "{% if %}"])
def test_a_template_that_shows_no_content_is_refused(base, pairs, template, capsys):
    Path("t.jinja").write_text(template)
    assert "--chat-template" in tiny.refusal(train_dpo, capsys, base=base, data=pairs, chat_template="t.jinja")


@pytest.mark.parametrize("prompt", ["Q", "<bos>Q"])
def test_plain_text_gets_one_bos(prompt):
    assert read([{"prompt": prompt, **ANSWERS}], with_template("llama3"), raw=True)[0][0] == "<bos>Q"


def test_tokens_that_would_merge_across_the_prompts_end_stay_apart():
    model = tokenizers.SentencePieceBPETokenizer()  # puts a space before every text
    model.train_from_iterator(["the cat sat \n"] * 3, special_tokens=["</s>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=model._tokenizer, eos_token="</s>")
    (pair,) = encode([{"prompt": "the ca", "chosen": "t", "rejected": " sat"}], tokenizer)
    assert pair.prompt.tolist() == tokenizer.encode("the ca")
    assert [tokenizer.convert_ids_to_tokens(ids) for ids in pair.answers] == [["t", "</s>"], ["\u2581sat", "</s>"]]


def test_a_model_without_pad_or_bos_trains_with_no_new_row(pairs):
    base, tokenizer = tiny.save_model("base", pad_token_id=None), tiny.tokenizer()
    tokenizer.pad_token = None
    tokenizer.save_pretrained(base)
    tiny.train(train_dpo, base=base, data=pairs, max_steps=1, merge=True, show_samples=2)
    assert tiny.load("out/merged").get_input_embeddings().num_embeddings == tiny.VOCABULARY
    assert len(transformers.AutoTokenizer.from_pretrained("out")) == len(tokenizer)


def test_the_oldest_content_is_cut_first():
    prompt = [
        turn("system", "a"),
        turn("user", "old old"),
        turn("assistant", "old"),
        turn("user", "the cat sat on a red mat by a hill"),
    ]
    record = {"prompt": prompt, "chosen": "good", "rejected": "bad"}
    expected = chatml(("system", "a"), ("user", " sat on a red mat by a hill"))
    length = len(tiny.tokenizer().encode(expected))
    assert read([record], max_length=length + len(tiny.tokenizer().encode("good" + END)), max_prompt_length=length) == [
        [expected, "good" + END, "bad" + END]
    ]


def test_cuts_keep_their_promises():
    generator, tokenizer = random.Random(0), tiny.tokenizer()

    def text(longest):
        return " ".join(generator.choices([*tiny.WORDS, "ü", "語"], k=generator.randint(1, longest)))

    for _ in range(150):
        system = [turn("system", text(12))] * generator.randint(0, 1)
        roles = ["user", "assistant"] * generator.randint(0, 3) + ["user"]
        prompt = system + [turn(role, text(30)) for role in roles]
        answers = ["good " + text(60), "bad " + text(60)]
        limits = argparse.Namespace(prompt=generator.randint(8, 90), answer=generator.randint(2, 90))
        total = limits.prompt + limits.answer
        record = {"prompt": prompt, "chosen": answers[0], "rejected": answers[1]}
        (pair,) = encode([record], tokenizer, max_length=total, max_prompt_length=limits.prompt)

        seen, whole = tokenizer.decode(pair.prompt), chatml(*(message.values() for message in prompt))
        whole_answers = [tokenizer.encode(answer + END) for answer in answers]
        assert seen.endswith(OPEN)
        if len(tokenizer.encode(whole)) <= max(limits.prompt, total - max(map(len, whole_answers))):
            assert seen == whole
        elif system and len(tokenizer.encode(chatml(system[0].values(), ("user", "")))) <= 0.75 * limits.prompt:
            assert seen.startswith(chatml(system[0].values()).removesuffix(OPEN))
        for ids, uncut in zip(pair.answers, whole_answers, strict=True):
            assert len(pair.prompt) + len(ids) <= total
            assert ids.tolist() == uncut[: len(ids)]
            assert (tokenizer.eos_token_id in ids) == (len(ids) == len(uncut))
            assert len(ids) == len(uncut) or len(pair.prompt) <= limits.prompt
