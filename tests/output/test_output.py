"""What a run shows, and what it uploads: with the real Hub client, against a server on the loopback address."""

import base64
import http.server
import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import datasets
import huggingface_hub
import pytest
import tiny
import torch

import common
import train_dpo
import train_grpo
import train_ppo


class Hub(http.server.BaseHTTPRequestHandler):
    def answer(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = 200, {}
        if self.headers.get("Authorization") != "Bearer hf_secret":
            status, reply = 401, {"error": "Invalid token"}
        elif self.path == "/api/repos/create":
            request = json.loads(body)
            if hub.private is None:
                hub.private = request.get("private", request.get("visibility") == "private")
            reply = {"url": f"{hub.url}/someone/model"}
        elif self.path == "/api/models/someone/model":
            reply = {"id": "someone/model", "private": hub.private}
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            reply = {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        elif "/commit/" in self.path and hub.failing:
            status, reply = 400, {"error": "Storage limit reached"}
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files = {file["path"]: base64.b64decode(file["content"]) for file in files}
            reply = {"commitUrl": f"{hub.url}/someone/model/commit/1", "commitOid": "1"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = answer


@pytest.fixture
def hub(monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.private, server.files, server.failing = (
            f"http://127.0.0.1:{server.server_port}",
            None,
            {},
            False,
        )
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def dpo(base, pairs):
    return {"base": base, "data": pairs, "max_steps": 2, "save_steps": 1, "hub_repo": "someone/model"}


@pytest.mark.parametrize("kind", ["adapter", "whole model"])
def test_only_the_result_goes_up_privately_and_without_secrets(hub, dpo, ppo, sft, kind, tmp_path_factory):
    options = dpo | {"system_prompt": "confidential", "show_samples": 2, "output": Path("out").resolve()}
    if kind == "adapter":
        tiny.interrupted(train_dpo, 1, sft_adapter=sft, **options)
        for name in ("wandb_config.json", "adapter_notes.txt"):
            Path("out", name).write_text("mine")
        tiny.train(train_dpo, sft_adapter=sft, merge=True, **options)
        model = {"adapter_config.json", "adapter_model.safetensors", "generation_config.json"}
    else:
        reward = f"{tiny.ROOT}/tests/helpers/rewards.py:noisy"
        options["base"] = tiny.save_model("base")
        Path("base/wandb_config.json").write_text("mine")
        tiny.train(train_ppo, full_finetune=True, reward_function=reward, **(ppo | options))
        model = {"config.json", "generation_config.json", "model.safetensors"}
    assert hub.private is True
    assert set(hub.files) == model | {"README.md", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    for secret in (tmp_path_factory.getbasetemp(), tiny.ROOT, "hf_secret", "confidential", "the red ran"):
        assert [name for name, content in hub.files.items() if str(secret).encode() in content] == []


def test_a_later_upload_has_a_card_that_names_the_repository_and_the_data(hub, dpo):
    tiny.train(train_dpo, **(dpo | {"hub_repo": None}))
    Path("out/README.md").write_text(before := Path("out/README.md").read_text().replace("# Trained", "# My own"))
    tiny.train(train_dpo, **dpo)
    assert Path("out/README.md").read_text() == before
    code, _, records = hub.files["README.md"].decode().partition("## Data")
    assert "from_pretrained(base, 'someone/model')" in code
    assert "'out'" not in code
    assert "## Serving\n\n    hf download someone/model --local-dir out\n    vllm serve " in code
    assert "# My own" in code
    assert records == before.partition("## Data")[2]
    assert 'data: ["pairs.jsonl"]' in records


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_printed_code_loads_an_nf4_base_in_nf4(pairs, kind, capsys):
    tiny.train(train_dpo, base=tiny.save_model("base", kind), data=pairs, quantize="nf4", max_steps=1)
    assert tiny.run_loading_code(capsys)["base"].config.quantization_config.bnb_4bit_quant_type == "nf4"
    assert ("The experts were in NF4 too" in Path("out/README.md").read_text()) == (kind == "qwen3_moe")


@pytest.mark.parametrize(
    ("script", "flags", "words"),
    [
        (train_dpo, {"all_pairs": True}, "--all-pairs has no effect"),
        (train_dpo, {"no_rslora": True, "full_finetune": True}, "--rslora has no effect"),
        (train_grpo, {"clip_high": 0.3}, "--clip-high has no effect"),
    ],
)
def test_a_flag_that_the_data_or_the_recipe_leaves_idle_is_named(base, pairs, script, flags, words, capsys):
    script.main(tiny.flags(base=base, data=pairs, dry_run=True, **flags))
    assert words in capsys.readouterr().out


def test_named_chat_templates_are_merged_and_uploaded(hub, dpo):
    base, tokenizer = tiny.save_model("base"), tiny.tokenizer()
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(base)
    tiny.train(train_dpo, merge=True, **(dpo | {"base": base}))
    name = "additional_chat_templates/tool_use.jinja"
    assert hub.files[name] == Path("out/merged", name).read_bytes() == b"{{ tools }}"


def test_a_public_repository_needs_the_flag(hub, dpo, capsys):
    tiny.train(train_dpo, hub_public=True, **dpo)
    assert hub.private is False
    assert "exists and is public" in tiny.refusal(train_dpo, capsys, output="other", **dpo)


def test_a_refused_token_stops_the_run_before_training(hub, dpo, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert "HF_TOKEN" in tiny.refusal(train_dpo, capsys, **dpo)
    assert not Path("out").exists()


def test_a_failed_upload_keeps_the_result_and_the_same_command_retries(hub, dpo, monkeypatch):
    hub.failing = True
    with pytest.raises(SystemExit, match=r"(?s)upload failed.*--hub-repo someone/model"):
        tiny.train(train_dpo, **dpo)
    hub.failing = False
    monkeypatch.delattr(common, "load_model")
    tiny.train(train_dpo, **dpo)
    assert hub.files["adapter_model.safetensors"] == Path("out/adapter_model.safetensors").read_bytes()


def test_samples_are_the_models_greedy_answers_kept_as_text(base, sft):
    prompt = "the cat\n# Title\r<script>\n```"
    held_out = tiny.write_jsonl("held.jsonl", [{"prompt": prompt, "chosen": "good", "rejected": "bad"}])
    options = {"base": base, "sft_adapter": sft, "data": held_out, "max_steps": 3, "lr": 1e-2}
    tiny.train(train_dpo, show_samples=1, **options)
    page = Path("out/samples.md").read_text(encoding="utf-8")
    headings = [line for line in page.splitlines()[1:] if line and not line.startswith("    ")]
    assert headings == ["## Prompt 1", "### Reference", "### Trained"]
    tokenizer = tiny.tokenizer()
    ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)["input_ids"]
    for adapter, part in zip((sft, "out"), page.split("\n### ")[1:], strict=True):
        output = tiny.load(base, adapter).generate(torch.tensor([ids], device=tiny.DEVICE), max_new_tokens=48)
        expected = tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)
        assert [line[4:] for line in part.splitlines()[2:]] == list(map(common.printable, expected.splitlines()))


def test_a_log_file_gets_plain_lines_and_no_warnings(base):
    datasets.Dataset.from_list(tiny.random_pairs(8)).to_parquet("pairs.parquet")
    flags = tiny.flags(base=base, data="pairs.parquet", quantize="nf4", show_samples=1, merge=True)
    printed = subprocess.run([sys.executable, tiny.ROOT / "train_dpo.py", *flags], capture_output=True, check=True)
    assert printed.stderr == b""
    assert re.search(rb"\nstep 1/2: loss 0\.693, [^\r\n]+; \d\d:\d\d left\n", printed.stdout)


def test_an_unquantized_run_does_not_import_bitsandbytes(ppo, sft, reward_adapter):
    """Its import is slow and, unguarded, asks the Hub for a kernel."""
    Path("run.py").write_text("import sys, train_ppo\ntrain_ppo.main()\nassert 'bitsandbytes' not in sys.modules")
    flags = tiny.flags(sft_adapter=sft, reward_model=reward_adapter, value_model=reward_adapter, show_samples=1, **ppo)
    assert "Saved to out" in tiny.finish(tiny.launch(Path("run.py").resolve(), flags))


def test_curves_and_trackers_get_the_metrics(dpo):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    pytest.importorskip("matplotlib")
    tiny.train(train_dpo, **(dpo | {"hub_repo": None, "report_to": "tensorboard", "run_name": "trial"}))
    assert Path("out/curves.png").read_bytes().startswith(b"\x89PNG")
    events = reader.EventAccumulator("out/tensorboard/trial").Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(tiny.column("loss"))
