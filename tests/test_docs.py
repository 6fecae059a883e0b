"""The commands in the docs, in their order, with tiny models in place of the named ones."""

import importlib
import io
import re
import shlex
import shutil
from pathlib import Path

import pytest
import tiny

import common
import train_dpo
import train_sft

PAGES = {
    path.name: path.read_text(encoding="utf-8") for path in [tiny.ROOT / "README.md", *tiny.ROOT.glob("docs/*.md")]
}
SCRIPTS = [path.stem for path in tiny.ROOT.glob("train_*.py")]


def words_of(line, base):
    """A command with a tiny model and few steps."""
    _, script, *argv = shlex.split(line.rpartition("&& ")[2])
    if re.search("ppo|grpo|distill", script):
        argv += ["--max-new-tokens", "8"]
    if "--teacher" in argv:
        argv += ["--teacher", base]
    return script.removesuffix(".py"), [*argv, "--base", base, "--max-steps", "2"]


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if "```sh" in text])
def test_commands_run(page, monkeypatch, capsys):
    base = tiny.save_model(Path("base").resolve(), max_position_embeddings=1024)
    shutil.copytree(tiny.ROOT / "examples", "examples")
    shutil.copy("examples/pairs.jsonl", "pairs.jsonl")
    monkeypatch.setattr(common, "LONG_ANSWER_TOKENS", 8)
    monkeypatch.setattr(common, "CHAT_ANSWER_TOKENS", 8)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    for code, name in re.findall(r"```\w+\n(# (\w+\.\w+)\n.*?)```", PAGES[page], re.S):
        Path(name).write_text(code)
    for line in "".join(re.findall(r"```sh\n(.*?)```", PAGES[page], re.S)).replace("\\\n", "").splitlines():
        script, argv = words_of(line, base)
        outcome = importlib.import_module(script).main(argv)
        if {"--dry-run", "--chat", "--prompt"} & set(argv):
            assert outcome is None and capsys.readouterr().out
        elif "--eval-only" in argv:
            assert outcome.examples
        else:
            assert (outcome.folder / "adapter_model.safetensors").exists()

    monkeypatch.setitem(train_dpo.RECIPE.defaults, "base", base)
    monkeypatch.syspath_prepend(Path.cwd())
    for code in re.findall(r"```python\n(import .*?)```", PAGES[page], re.S):
        exec(code, {})


@pytest.mark.parametrize("records", re.findall(r"```json\n(.*?)```", PAGES["data.md"], re.S))
def test_each_sample_record_is_read_whole(records, base, capsys):
    Path("sample.json").write_text(records)
    train_sft.main(["--base", base, "--data", "sample.json", "--dry-run"])
    printed = capsys.readouterr().out
    assert re.search(r"kept [12] of", printed) and "Not reading" not in printed


def test_flags_have_help_and_a_use_and_the_docs_name_no_others():
    source = "".join(Path(tiny.ROOT, f"{name}.py").read_text(encoding="utf-8") for name in ("common", *SCRIPTS))
    # Only what is read from a group of options counts: `.split` and `.dtype` are also a string's and a tensor's.
    groups = r"(?:options|\.data|\bdata|\.?model|training|output|dpo|ppo|vllm|own|Options\])"
    read = set(re.findall(rf"{groups}\.(?=(\w+)\b(?!\())", source))
    flags = set()
    for script in SCRIPTS:
        parser = importlib.import_module(script).RECIPE.parser()
        assert "default: 42" in " ".join(parser.format_help().split())
        for action in parser._actions[1:]:
            assert action.help
            assert action.dest in read, action.dest
            flags |= set(action.option_strings)
    pages = "".join(text for name, text in PAGES.items() if name not in ("performance.md", "serving.md"))
    assert set(re.findall(r"`(--[a-z-]+)[ `]", pages)) - flags == {
        "--help",
        "--shutdown-timeout",
        "--no-enable-chunked-prefill",
    }


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for page, anchor in re.findall(r"\]\((?:docs/)?([\w.-]*)#?([\w-]*)\)", text):
            if page.endswith(".png"):
                assert (tiny.ROOT / "docs" / page).exists()
                continue
            titles = re.findall(r"^#+ (.*)", PAGES[page or name], re.M)
            anchors = [title.lower().replace(" ", "-").replace(".", "") for title in titles]
            assert anchor in ["", *anchors], (name, anchor)


def test_without_the_examples_missing_data_is_an_error(base, monkeypatch, capsys):
    monkeypatch.setitem(importlib.import_module("train_dpo").RECIPE.defaults, "sample", Path("examples/pairs.jsonl"))
    assert "--data is needed" in tiny.refusal(importlib.import_module("train_dpo"), capsys, base=base)
