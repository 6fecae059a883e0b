"""The commands in the docs, in their order, with tiny models in place of the named ones."""

import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest
import tiny

PAGES = {
    path.name: path.read_text(encoding="utf-8") for path in [tiny.ROOT / "README.md", *tiny.ROOT.glob("docs/*.md")]
}
SCRIPTS = [path.stem for path in tiny.ROOT.glob("train_*.py")]


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if "```sh" in text])
def test_commands_run(page, base):
    shutil.copytree(tiny.ROOT / "examples", "examples")
    shutil.copy("examples/pairs.jsonl", "pairs.jsonl")
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", PAGES[page], re.S):
        Path(name).write_text(code)
    reward = tiny.save_model("classifier", auto=tiny.CLASSIFIER, id2label={0: "NEGATIVE", 1: "POSITIVE"})
    blocks = "".join(re.findall(r"```sh\n(.*?)```", PAGES[page], re.S)).replace("\\\n", "")
    for line in re.sub(r"\S+sst-2-english", reward, blocks).splitlines():
        _, script, *argv = shlex.split(line.rpartition("&& ")[2])
        argv += ["--max-new-tokens", "8"] * bool(re.search("ppo|grpo", script))
        before = len(list(Path().rglob("run.json")))
        importlib.import_module(script.removesuffix(".py")).main([*argv, "--base", base, "--max-steps", "2"])
        assert (len(list(Path().rglob("run.json"))) == before) == ("--dry-run" in argv or "--eval-only" in argv)
    for result in re.findall(r"--output (\S+)", blocks):
        assert Path(result, "adapter_model.safetensors").exists()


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
            titles = re.findall(r"^#+ (.*)", PAGES[page or name], re.M)
            anchors = [title.lower().replace(" ", "-").replace(".", "") for title in titles]
            assert anchor in ["", *anchors], (name, anchor)


def test_without_the_examples_missing_data_is_an_error(base, monkeypatch, capsys):
    monkeypatch.setitem(importlib.import_module("train_dpo").RECIPE.defaults, "sample", Path("examples/pairs.jsonl"))
    assert "--data is needed" in tiny.refusal(importlib.import_module("train_dpo"), capsys, base=base)
