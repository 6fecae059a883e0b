"""Large data is tokenized once, by several processes, and never read stale."""

import json
import os
import shutil
from pathlib import Path

import pytest
import tiny

import common
import train_dpo
import train_grpo
import train_sft


@pytest.fixture
def large(monkeypatch):
    """Any data counts as large, and as several chunks."""
    monkeypatch.setattr(common, "LARGE_DATA_BYTES", 0)
    monkeypatch.setattr(common, "CHUNK_RECORDS", 5)


def job_of(script, **options):
    return script.prepare(script.RECIPE.parse(tiny.flags(**options)))


@pytest.mark.parametrize("script", [train_sft, train_dpo, train_grpo])
def test_workers_and_the_cache_give_the_data_and_the_report_of_a_plain_read(base, script, monkeypatch, capsys):
    records = tiny.random_pairs(20)
    records += [
        records[0],
        records[1] | {"prompt": ""},
        records[2] | {"prompt": "the cat " * 400, "tools": [{"name": "f"}]},
    ]
    options = {"base": base, "data": tiny.write_jsonl("a.jsonl", records)}
    plain, report = job_of(script, **options), capsys.readouterr().out
    assert not Path("assets").exists()

    monkeypatch.setattr(common, "LARGE_DATA_BYTES", 0)
    monkeypatch.setattr(common, "CHUNK_RECORDS", 5)
    first = job_of(script, **options)
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(report.splitlines())
    monkeypatch.delattr(common.Encoder, "encode")
    monkeypatch.delattr(common, "label_arrays")
    second = job_of(script, **options)
    assert set(report.splitlines()) < set(capsys.readouterr().out.splitlines())
    assert plain.inputs == first.inputs == second.inputs
    assert plain.chat.tokenizer.chat_template == second.chat.tokenizer.chat_template != tiny.tokenizer().chat_template


def test_whatever_changes_the_tokens_misses_the_cache(base, pairs, large, monkeypatch, capsys):
    shutil.copy(pairs, data := Path("a.jsonl"))
    shutil.copytree(base, "base")
    Path("t.jinja").write_text(tiny.tokenizer().chat_template)
    hashes = []

    def check(**options):
        hashes.append(job_of(train_dpo, base="base", data=data, chat_template="t.jinja", **options).inputs["the data"])
        assert "The tokens come from" not in capsys.readouterr().out

    check()
    check(max_length=30)
    check(system_prompt="S")
    times = data.stat()
    data.write_text(data.read_text().replace("cat", "dog"))
    os.utime(data, ns=(times.st_atime_ns, times.st_mtime_ns))
    check()
    Path("t.jinja").write_text("a" + tiny.tokenizer().chat_template)
    check()
    (tokenizer := tiny.tokenizer()).add_tokens(["good"])
    tokenizer.save_pretrained("base")
    Path("base/config.json").write_text(
        json.dumps(json.loads(Path(base, "config.json").read_text()) | {"vocab_size": 400})
    )
    check()
    assert len(set(hashes)) == 6
    Path("edited.py").write_text("another release")
    monkeypatch.setattr(common, "__file__", "edited.py")
    check()


def test_a_cache_may_be_cut_or_deleted_at_any_time(base, pairs, large, monkeypatch):
    options = {"base": base, "data": pairs, "lr": 1e-3, "max_steps": 4}
    tiny.train(train_sft, output="expected", **options)
    (file,) = Path("assets").rglob("*.sqlite")
    file.write_bytes(file.read_bytes()[:5000])
    tiny.interrupted(train_sft, 1, **options)
    tiny.during_step(monkeypatch, 3, lambda _: shutil.rmtree("assets"))
    tiny.train(train_sft, **options)
    tiny.assert_same_run("out", "expected")


def test_a_mistake_that_a_worker_finds_is_one_message(base, pairs, large, capsys):
    printed = tiny.refusal(train_grpo, capsys, base=base, data=pairs, max_prompt_length=2)
    assert printed == "error: --max-prompt-length 2 leaves no room before the assistant's header. Raise it.\n"


def test_a_log_shows_progress(base, pairs, monkeypatch, capsys):
    monkeypatch.setattr(common, "PROGRESS_SECONDS", -1)
    job_of(train_sft, base=base, data=pairs)
    assert "tokenizing: 20 records so far" in capsys.readouterr().out


def test_a_machines_processes_tokenize_once(base, pairs):
    Path("run.py").write_text(
        "import common, train_sft\n"
        "common.LARGE_DATA_BYTES, fill = 0, common.Dataset.fill\n"
        "common.Dataset.fill = lambda *inputs: (print('filling', flush=True), fill(*inputs))\n"
        "train_sft.main()"
    )
    flags = tiny.flags(base=base, data=pairs, max_steps=1)
    printed = tiny.finish(tiny.launch(Path("run.py").resolve(), flags, processes=2))
    assert (printed.count("filling"), printed.count("kept 22 of 22")) == (1, 1)
