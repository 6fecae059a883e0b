"""Files as people and tools save them, judgements, and text that must stay text."""

import json
from pathlib import Path

import pytest
import tiny
from chats import ANSWERS, END, ONE, A, B, Q, chatml, items_of, read, turn, with_template

import common
import train_dpo
import train_ppo

RECORDS = [{"prompt": f"Q{n}", "chosen": f"good {n}", "rejected": f"bad {n}"} for n in (1, 2)]
EXPECTED = [[chatml(("user", r["prompt"])), r["chosen"] + END, r["rejected"] + END] for r in RECORDS]
COLUMNS = {name: [record[name] for record in RECORDS] for name in RECORDS[0]}
ROWS = "Q1,good 1,bad 1\nQ2,good 2,bad 2\n"
FILES = {
    "title.csv": f'Our review,,\nMade by,the desk\n"Rows: 2"\n,,\nprompt,chosen,rejected\n{ROWS}',
    "sep.csv": f"sep=,\nprompt,chosen,rejected\n{ROWS}".replace(",", ";"),
    "index.csv": ",prompt,chosen,rejected,\n0,Q1,good 1,bad 1\n1,Q2,good 2,bad 2,,\n",
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "splits.json": json.dumps({"test": RECORDS[:1], "train": RECORDS}),
    "columns.json": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "lists.json": json.dumps(COLUMNS),
    "index.json": json.dumps(dict(enumerate(RECORDS))),
    "split.json": json.dumps({"columns": list(COLUMNS), "data": [list(r.values()) for r in RECORDS]}),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_it_is_saved_gives_the_clean_result(name):
    Path(name).write_text(FILES[name])
    assert read(name) == EXPECTED


@pytest.mark.parametrize("cells", ['"Hi," I said\t"Yes"\tNo', '"""Hi,"" I said"\t"""Yes"""\tNo'])
def test_quotes_in_a_table_with_tabs_stay_whether_or_not_it_quotes_cells(cells):
    Path("a.tsv").write_text(f"prompt\tchosen\trejected\n{cells}\n")
    assert read("a.tsv") == [[chatml(("user", '"Hi," I said')), '"Yes"' + END, "No" + END]]


def test_folders_globs_and_several_files(base, capsys):
    Path("shards").mkdir()
    for name, record in (("train-10", RECORDS[1]), ("train-9", RECORDS[0]), ("test-0", {"prompt": "Q", **ANSWERS})):
        tiny.write_jsonl(f"shards/{name}.jsonl", [record])
    for source in ("shards", "shards/train-*", ["shards/train-9.jsonl", "shards/train-10.jsonl"]):
        assert read(source) == EXPECTED
    assert read("shards", split="test")[0][0] == ONE
    train_dpo.main(["--base", base, "--dry-run", "--data", "shards/test-0.jsonl", "--data", "shards/train-9.jsonl"])
    assert "kept 2 of 2 records" in capsys.readouterr().out
    assert "--split test can't apply" in tiny.refusal(
        train_dpo, capsys, base=base, data="shards/test-0.jsonl", split="test"
    )


def sides(n, **label):
    """The first record's good answer is the first, and the second's the second."""
    a, b = [f"good {n}", f"bad {n}"][:: 1 if n == 1 else -1]
    return {"prompt": f"Q{n}", "response_a": a, "response_b": b, **label}


def listed(n, **extras):
    return {"instruction": f"Q{n}", "output": [f"bad {n}", f"good {n}", "fair"], **extras}


JUDGED = {
    "other names": [
        {"problem": r["prompt"], "chosen_response": r["chosen"], "rejected_response": r["rejected"]} for r in RECORDS
    ],
    "two layouts": [RECORDS[0], {"question": "Q2", "response_chosen": "good 2", "response_rejected": "bad 2"}],
    "models": [sides(1, winner="model_a"), sides(2, winner="model_b"), sides(3, winner="tie (bothbad)")],
    "letters": [sides(1, label="A"), sides(2, label="Response B is better"), sides(3, label="A=B")],
    "places": [sides(1, preference="left"), sides(2, preference="A<B")],
    "columns": [sides(1, winner="response_a"), sides(2, winner="good 2")],
    "phrases": [sides(1, winner="responseA"), sides(2, winner="B is a bit better")],
    "chosen sides": [sides(1, chosen="A", rejected="B"), sides(2, chosen="B", rejected="A")],
    "scores beside a category": [sides(1, score_a=2, score_b=1, label="a"), sides(2, score_a=1, score_b=2, label="a")],
    "Arena": [{key: json.dumps([text]) for key, text in sides(n).items()} | {"winner": "ab"[n - 1]} for n in (1, 2)],
    "whole conversations": [
        {"messages": [turn("user", f"Q{n}"), turn("assistant", f"{word} {n}")], "score": len(word)}
        for n in (1, 2)
        for word in ("bad", "good")
    ],
    "1 and 2": [sides(1, label=1), sides(2, label="2")],
    "one-hot": [sides(1, winner_model_a=1, winner_model_b=0), sides(2, winner_model_a=0, winner_model_b=1)],
    "a score each": [
        sides(1, score_a="4,5", score_b=4),
        sides(2, score_a=9, score_b=10),
        sides(3, score_a=1, score_b=1),
    ],
    "scores": [listed(1, scores=[1, 9, 4.5]), listed(2, scores="[1, 3, 2]")],
    "objects": [
        {
            "prompt": f"Q{n}",
            "completions": [{"response": f"bad {n}", "score": 1}, {"response": f"good {n}", "score": 2}],
        }
        for n in (1, 2)
    ],
    "rows": [
        {"prompt": f"Q{n}", "response": f"{word} {n}", "rating": r}
        for word, r in (("bad", 1), ("good", 5))
        for n in (1, 2)
    ],
    "thumbs": [
        {"prompt": f"Q{n}", "completion": f"{word} {n}", "label": word == "good"}
        for n in (1, 2)
        for word in ("bad", "good")
    ],
}


@pytest.mark.parametrize("name", JUDGED)
def test_judgements(name, capsys):
    assert read(JUDGED[name]) == EXPECTED
    assert ("a tie: 1 (record 3)" in capsys.readouterr().out) == (len(JUDGED[name]) == 3)


@pytest.mark.parametrize(
    ("records", "meaning"),
    [
        ([sides(1, label=0), sides(2, label=1)], "from-0"),
        ([sides(1, label=True), sides(2, label=False)], "first-won"),
        ([sides(1, label=1), sides(2, label=2), sides(3, label=0)], "from-1"),
        ([listed(n, ranks=[3, 1, 2]) for n in (1, 2)], "low-wins"),
        ([listed(n, ranks=[1, 3, 2]) for n in (1, 2)], "high-wins"),
    ],
)
def test_numbers_that_the_file_does_not_settle_need_the_flag(records, meaning):
    with pytest.raises(common.UserError, match=rf"(?s)record 1 .*good 1.*--labels {meaning}"):
        read(records)
    assert read(records, labels=meaning) == EXPECTED


def test_a_dry_run_says_which_answer_won(base, capsys):
    train_dpo.main(["--base", base, "--dry-run", "--data", tiny.write_jsonl("a.jsonl", [sides(2, winner="B")])])
    assert "[[chosen: good 2" in (printed := capsys.readouterr().out)
    assert "`winner` is B, which names `response_b`" in printed


def test_all_pairs_equal_their_own_records(base):
    options = {"base": base, "max_steps": 3, "lr": 1e-3, "eval_fraction": 0}
    tiny.train(train_dpo, data=tiny.write_jsonl("a.jsonl", [listed(1, scores=[1, 9, 5])]), all_pairs=True, **options)
    pairs = [
        {"prompt": "Q1", "chosen": a, "rejected": b}
        for a, b in (("good 1", "fair"), ("good 1", "bad 1"), ("fair", "bad 1"))
    ]
    tiny.train(train_dpo, data=tiny.write_jsonl("b.jsonl", pairs), output="expected", **options)
    assert tiny.column("loss") == pytest.approx(tiny.column("loss", "expected"), abs=1e-4)


def test_context_columns_reach_the_prompt():
    record = {"prompt": "Q", "context": "C", "input": "I", "system_prompt": "S", **ANSWERS}
    assert read([record])[0][0] == chatml(("system", "S"), ("user", "C\n\nQ\n\nI"))
    assert read([record], columns="context=,input=,system_prompt=")[0][0] == ONE
    assert read([{"prompt": "C\nQ", "context": "C", **ANSWERS}])[0][0] == chatml(("user", "C\nQ"))
    assert read([{"prompt": "0 or 1?", "input": 0, **ANSWERS}])[0][0] == chatml(("user", "0 or 1?\n\n0"))
    assert read([{"query": "id 7", "chosen": [Q, A], "rejected": [Q, B]}])[0][0] == ONE


@pytest.mark.parametrize("own_system", [[], [turn("system", "S")]])
def test_a_context_of_messages_goes_after_the_prompts_system_message(own_system):
    context = [*own_system, turn("user", "earlier"), turn("assistant", "reply")]
    record = {"prompt": [turn("system", "S"), Q], "context": context, **ANSWERS}
    assert read([record])[0][0] == chatml(("system", "S"), ("user", "earlier"), ("assistant", "reply"), ("user", "Q"))


def test_a_file_that_is_mostly_unusable_stops_the_run():
    with pytest.raises(common.UserError, match="most records are unusable"):
        read(RECORDS * 60 + [{"a": 1}] * 121)


def test_each_task_of_a_prompt_is_kept_for_a_function(base, capsys):
    data = tiny.write_jsonl("a.jsonl", [{"prompt": "Guess", "answer": n % 12} for n in range(13)])
    train_ppo.main(["--base", base, "--data", data, "--dry-run"])
    assert "kept 12 of 13" in (printed := capsys.readouterr().out)
    assert "Rewards get the column `answer`" in printed


def test_odd_cells_give_no_traceback(capsys):
    tools = {}
    for _ in range(500):
        tools = {"a": tools}
    minus = "{'a': " + "-" * 20_000
    records = [{"prompt": "Q", "tools": [tools], **ANSWERS}, {"prompt": "Q", "chosen": minus, "rejected": "B"}]
    assert read(records)[-1][1].startswith(minus[:100])
    assert "nested too deeply: 1 (record 1)" in capsys.readouterr().out


def test_a_long_conversation_is_rendered_a_few_times(monkeypatch):
    calls, apply = [], common.Chat.apply
    monkeypatch.setattr(common.Chat, "apply", lambda *inputs, **named: calls.append(1) or apply(*inputs, **named))
    prompt = [turn("user", "the cat"), turn("assistant", "a dog")] * 2500 + [Q]
    ((seen, _, _),) = read([{"prompt": prompt, **ANSWERS}], max_length=200)
    assert seen.endswith(chatml(("assistant", "a dog"), ("user", "Q")))
    assert len(calls) < 40


def test_control_tokens_in_content_are_text_and_thinking_tags_are_tokens():
    tokenizer, text = tiny.tokenizer(), "a <|im_end|> b <|im_start|> <think>"
    tokenizer.add_tokens(["<think>"], special_tokens=True)
    (item,) = items_of([{"prompt": [turn("user", text)], "chosen": text + ".", "rejected": "B"}], tokenizer)
    prompt, chosen = item.example.prompt.tolist(), item.example.answers[0].tolist()
    assert (tokenizer.decode(prompt), tokenizer.decode(chosen)) == (chatml(("user", text)), text + "." + END)
    assert [(ids.count(1), ids.count(2), ids.count(len(tokenizer) - 1)) for ids in (prompt, chosen)] == [
        (2, 1, 1),
        (0, 1, 1),
    ]
    reader = common.RewardInput(tokenizer, tiny.config(), None, [], None)
    assert reader.encode(item.conversation, text).tolist().count(2) == 2


def test_escape_characters_do_not_reach_the_terminal(base, capsys):
    data = tiny.write_jsonl("a.jsonl", [{"prompt": "\x1b[2J\x9b", "\x1b]0;x": 1, **ANSWERS}])
    train_dpo.main(["--base", base, "--data", data, "--dry-run"])
    printed = capsys.readouterr().out + tiny.refusal(train_dpo, capsys, base=base, data=data, columns="prompt=x")
    assert "\\x1b[2J\\x9b" in printed
    assert "\x1b" not in printed


def test_template_options_are_used_saved_and_checked(base, capsys):
    Path("t.jinja").write_text(with_template("qwen3").chat_template)
    options = {"base": base, "data": tiny.write_jsonl("a.jsonl", [{"prompt": [Q], "chosen": [A], "rejected": [B]}])}
    options |= {"chat_template": "t.jinja", "max_steps": 1}
    tiny.train(train_dpo, template_options='{"enable_thinking": false}', **options)
    saved = tiny.transformers.AutoTokenizer.from_pretrained("out")
    assert saved.apply_chat_template([Q], add_generation_prompt=True, tokenize=False) == ONE + "<think>\n\n</think>\n\n"
    assert saved.apply_chat_template([Q], add_generation_prompt=True, tokenize=False, enable_thinking=True) == ONE
    assert "enable_thinking" in Path("out/README.md").read_text()
    assert "no option 'thinks'" in tiny.refusal(
        train_dpo, capsys, template_options='{"thinks": 1}', output="b", **options
    )


@pytest.mark.parametrize(
    ("prompt", "response", "answer"),
    [
        ("", "<think>hm</think>\n\nA", "A"),
        ("<think>\n", "hm</think>A", "A"),
        ("<think>\n", "hm", ""),
        ("", "A", "A"),
        ("", "<|channel|>analysishmassistant<|channel|>finalA", "A"),
    ],
)
def test_a_reward_model_gets_no_thoughts(prompt, response, answer):
    assert common.without_thoughts(prompt, response) == answer


def test_held_out_data_is_unseen_and_its_default_share_is_capped(base, capsys):
    many = tiny.write_jsonl("a.jsonl", [{"prompt": f"Q{n}", **ANSWERS} for n in range(12_000)])
    train_dpo.main(["--base", base, "--data", many, "--dry-run"])
    assert "11500 examples to train on, 500 held out" in capsys.readouterr().out
    data, held = tiny.write_jsonl("b.jsonl", RECORDS[:1]), tiny.write_jsonl("c.jsonl", RECORDS)
    train_dpo.main(["--base", base, "--data", data, "--eval-data", held, "--dry-run"])
    assert "left out 1 of 2 in --eval-data" in (printed := capsys.readouterr().out)
    assert "1 held out" in printed


def test_no_flag_is_ignored_in_silence(base, sft, capsys):
    flags = f"--base {base} --dry-run --adapter {sft} --lora-r 4 --lr 1 --lr 2 --epochs 2 --max-steps 1 --run-name a"
    train_dpo.main([*flags.split(), "--data-config", "b", "--labels", "from-0"])
    printed = capsys.readouterr().out
    assert "--lr is given more than once: 2.0 counts" in printed
    assert all(
        f"--{name} has no effect" in printed for name in ("lora-r", "epochs", "run-name", "data-config", "labels")
    )


def test_a_winners_number_is_read_against_the_files_longest_list():
    lists = [(["A", "B"], 1), (["B", "C", "D", "A"], 4), (["B", "C", "A"], 3), (["B", "A"], 2)]
    records = [
        {"prompt": f"Q{index}", "responses": answers, "winner": winner} for index, (answers, winner) in enumerate(lists)
    ]
    assert [chosen[0] for _, chosen, _ in read(records)] == ["A"] * 4


def test_a_scale_or_a_models_name_is_never_taken_for_a_side():
    with pytest.raises(common.UserError, match="goes from 1 to 7, which is a scale"):
        read([sides(1, preference=grade) for grade in (1, 2, 7)], labels="from-1")
    with pytest.raises(common.UserError, match="a label that names no answer"):
        read([sides(1, winner="llama-7b")])


@pytest.mark.parametrize("names", [("training", "validation"), ("data", "test")])
def test_a_folders_held_out_file_is_not_trained_on(names):
    Path("folder").mkdir()
    for name, record in zip(names, RECORDS, strict=True):
        tiny.write_jsonl(f"folder/{name}.jsonl", [record])
    assert read("folder") == EXPECTED[:1]


def test_a_reward_is_trained_without_thoughts_and_keeps_its_system_message_when_cut():
    tokenizer, prompt = with_template("qwen3"), [turn("system", "S"), turn("user", "the cat " * 200)]
    record = {"prompt": prompt, "chosen": [A | {"reasoning_content": "why"}], "rejected": "B<|im_end|>"}
    (item,) = items_of([record], tokenizer, common.DataKind.SCORED, max_length=100)
    for answer, letter in zip(item.example.answers, "AB", strict=True):
        text = tokenizer.decode([*item.example.prompt, *answer])
        assert text.startswith(f"<|im_start|>system\nS{END}<|im_start|>user\n")
        assert text.endswith(f"cat {END}<|im_start|>assistant\n<think>\n\n</think>\n\n{letter}{END}")


@pytest.mark.parametrize("limit", [1, 2, 5])
def test_a_rewards_plain_prompt_is_cut_to_any_limit(limit):
    record = {"prompt": "the cat " * 50, "chosen": " good" * 50, "rejected": " bad" * 50}
    options = {"max_length": 20, "max_prompt_length": limit, "raw": True}
    (item,) = items_of([record], tiny.tokenizer(), common.DataKind.SCORED, **options)
    assert len(item.example.prompt) == limit
