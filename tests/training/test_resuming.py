"""Which run a command continues, and what may happen to a run in between."""

import contextlib
import dataclasses
import datetime
import http.server
import importlib
import json
import shutil
import sys
import threading
from pathlib import Path

import huggingface_hub
import pytest
import tiny
import torch
from released_runs import RUNS

import common
import train_dpo
import train_grpo
import train_ppo
import train_reward
import train_sft

REWARDS = f"{tiny.ROOT}/tests/helpers/rewards.py"


@pytest.fixture
def dpo(base, pairs):
    return {"base": base, "data": pairs, "max_steps": 4, "lr": 1e-3}


def with_new_flag(monkeypatch, **defaults):
    @dataclasses.dataclass(frozen=True)
    class Later:
        """later"""

        novelty: int = common.flag(0, "added by a later release", type=int)

    recipe = train_dpo.RECIPE
    later = dataclasses.replace(recipe, groups=(*recipe.groups, Later), defaults=recipe.defaults | defaults)
    monkeypatch.setattr(train_dpo, "RECIPE", later)


def test_the_default_folders_name_is_stable(monkeypatch):
    shutil.copytree(tiny.ROOT / "tests/released", ".", dirs_exist_ok=True)
    with_new_flag(monkeypatch, warmup=0.5)
    train_dpo.main(
        ["--base", "base", "--data", "pairs.jsonl", "--max-steps", "1", "--novelty", "0", "--show-samples", "0"]
    )
    assert [path.name for path in Path("outputs").iterdir()] == ["dpo-6b7d6455"]


@pytest.mark.parametrize("output", [None, "out"])
def test_a_run_survives_new_flags_and_new_defaults(dpo, output, monkeypatch, capsys):
    tiny.train(train_dpo, output="expected", **dpo)
    tiny.interrupted(train_dpo, 2, output=output, **dpo)
    with_new_flag(monkeypatch, warmup=0.5, lora_r=2)
    if output:
        assert "--novelty was 0, is now 1" in tiny.refusal(train_dpo, capsys, novelty=1, **dpo)
    train_dpo.main(tiny.flags(output=output, **dpo))
    assert "resuming" in capsys.readouterr().out
    (folder,) = [output] if output else Path("outputs").iterdir()
    tiny.assert_same_run(folder, "expected")


@pytest.mark.parametrize("output", [None, "outputs/dpo-0123abcd"])
def test_a_released_run_keeps_its_default_rate_and_never_restarts_in_silence(output, capsys):
    shutil.copytree(tiny.ROOT / "tests/released", ".", dirs_exist_ok=True)
    tiny.copy_checkpoint("train_dpo", 2, folder := "outputs/dpo-0123abcd")
    settings = Path(folder, "checkpoint-2/run.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"--lr": 5e-6}))
    options = RUNS["train_dpo"] | {"lr": None, "output": output}
    shutil.copytree(folder, "spare")
    changed = options | {"system_prompt": "other tokens"}
    if output:
        assert "--allow-other-data" in tiny.refusal(train_dpo, capsys, **changed)
    else:
        train_dpo.main(tiny.flags(**changed))
        assert f"--output {folder} --allow-other-data" in capsys.readouterr().out
    tiny.train(train_dpo, **(changed | {"output": "spare", "allow_other_data": True}))
    train_dpo.main(tiny.flags(**options))
    assert capsys.readouterr().out.count("resuming") == 2
    assert tiny.column("lr", folder)[2:] == tiny.column("lr", "spare")[2:] == pytest.approx([3.75e-6, 1.25e-6])


@pytest.mark.parametrize("script", [train_sft, train_reward, train_grpo])
def test_the_other_scripts_resume_exactly(dpo, script):
    options = dpo | {"show_samples": None if script is train_reward else 0, "eval_steps": 1}
    if script is train_grpo:
        options |= {
            "reward_function": f"{REWARDS}:noisy",
            "max_new_tokens": 6,
            "batch_size": 8,
            "samples_per_prompt": 4,
        }
    tiny.train(script, output="expected", **options)
    tiny.interrupted(script, 2, **options)
    if script is train_grpo:
        with open("out/rollouts.jsonl", "a") as file:
            file.write('{"step": 3, "prompt": "of a step that was lost"}\n{"step": 3, "pro')
    tiny.train(script, **options)
    tiny.assert_same_run("out", "expected")
    if script is train_grpo:
        assert Path("out/rollouts.jsonl").read_text() == Path("expected/rollouts.jsonl").read_text()


def test_a_checkpoint_comes_with_time_too(dpo, monkeypatch):
    monkeypatch.setattr(common, "SAVE_SECONDS", 0)
    tiny.train(train_dpo, keep_checkpoints=9, **dpo)
    assert len(list(Path("out").glob("checkpoint-*"))) == 4


def test_a_failure_between_a_steps_updates_saves_the_step_before(ppo, monkeypatch):
    options = ppo | {"reward_function": f"{REWARDS}:noisy", "max_steps": 3, "lr": 1e-3}
    tiny.train(train_ppo, output="expected", **options)
    calls, update = [], common.Optimizer.update
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(common.Optimizer, "update", lambda *inputs: calls.append(1 / (6 - len(calls))) or update(*inputs))
        tiny.train(train_ppo, **options)
    assert Path("out/checkpoint-1").exists()
    tiny.train(train_ppo, **options)
    tiny.assert_same_run("out", "expected")


FUNCTION = """
import pathlib
def reward(prompts, responses, records):
    scores = []
    for response in responses:
        if len(scores) == 1 and pathlib.Path("out/rollouts.jsonl").exists() and {fails}:
            raise KeyError(response)
        scores.append({scale} * 1.0)
    return scores
"""


def test_a_failing_reward_shows_its_line_and_a_mended_one_measures_the_whole_gain(ppo, capsys):
    options = ppo | {"reward_function": "mine.py:reward", "max_steps": 3}
    Path("mine.py").write_text(FUNCTION.format(fails=True, scale=1))
    printed = tiny.refusal(train_ppo, capsys, **options)
    assert "at line 7 of mine.py:\n    raise KeyError(response)" in printed
    assert f"KeyError: {printed.rpartition('Response: ')[2].strip()} at" in printed
    Path("mine.py").write_text(FUNCTION.format(fails=False, scale=100))
    last = tiny.train(train_ppo, **options)[-1]
    assert "resuming from out/checkpoint-1" in (printed := capsys.readouterr().out)
    assert "The reward function has changed" in printed
    assert "the training reward went from 100.000 to 100.000" in printed
    assert (last["eval_reward"], last["eval_reward_gain"]) == (100, 0)


def test_a_reward_file_gets_its_own_common(ppo):
    Path("mine").mkdir()
    Path("mine/common.py").write_text("SCORE = 7")
    code = "import common\ndef f(p, *_):\n    from common import SCORE\n    return [SCORE + common.SCORE] * len(p)"
    Path("mine/reward.py").write_text(code)
    assert tiny.train(train_ppo, reward_function="mine/reward.py:f", **ppo)[0]["reward"] == 14
    common.user_code_at("other.py", train_ppo.RECIPE.parse([]))
    assert str(Path("mine").resolve()) not in sys.path


@pytest.mark.parametrize("output", [None, "out"])
def test_a_run_keeps_its_date(dpo, output, monkeypatch, capsys):
    class Tomorrow(datetime.date):
        today = classmethod(lambda _: datetime.datetime.now().date() + datetime.timedelta(1))

    Path("t.jinja").write_text("{{ strftime_now('%d %b') }}" + tiny.tokenizer().chat_template)
    options = dpo | {"chat_template": "t.jinja", "output": output}
    tiny.interrupted(train_dpo, 2, **options)
    monkeypatch.setattr(datetime, "date", Tomorrow)
    train_dpo.main(tiny.flags(**options))
    assert "resuming" in capsys.readouterr().out
    train_dpo.main(tiny.flags(dry_run=True, **options))
    assert Tomorrow.today().strftime("\n%d %b<|im_start|>") in capsys.readouterr().out


def test_a_second_run_in_one_folder_is_refused(dpo, capsys):
    with contextlib.ExitStack() as stack:
        common.RunFolder(Path("out")).lock(stack)
        assert "in use by another run" in tiny.refusal(train_dpo, capsys, **dpo)
    assert len(tiny.train(train_dpo, **dpo)) == 4


@pytest.mark.parametrize("output", [None, "out"])
@pytest.mark.parametrize("flag", ["base", "reward_model"])
def test_replaced_weights_are_refused(ppo, flag, output, capsys):
    def save(seed):
        return tiny.save_model(
            "model", seed=seed, **({} if flag == "base" else {"auto": tiny.CLASSIFIER, "num_labels": 1})
        )

    options = ppo | {"reward_function": f"{REWARDS}:noisy", flag: save(0), "output": output}
    tiny.interrupted(train_ppo, 1, **options)
    save(1)
    assert f"the weights of {common.spelled(flag)} was" in tiny.refusal(train_ppo, capsys, **options)


@pytest.mark.parametrize(("offset", "value"), [(8, 1), (10, 8), (10, 99)], ids=["encrypted", "deflated", "unknown"])
def test_a_changed_byte_in_the_archives_directory_is_damage(offset, value):
    shutil.copytree(tiny.ROOT / "tests/released/0.3.0/train_sft/checkpoint-2", "checkpoint")
    assert common.damage_in(Path("checkpoint")) is None
    data = bytearray(Path("checkpoint/state.pt").read_bytes())
    data[data.index(b"PK\x01\x02") + offset] = value
    Path("checkpoint/state.pt").write_bytes(data)
    assert "state.pt" in common.damage_in(Path("checkpoint"))


@pytest.mark.parametrize("damage", ["zeros", "missing", "cut"])
def test_a_damaged_checkpoint_is_set_aside(dpo, damage, capsys):
    tiny.train(train_dpo, output="expected", **dpo)
    tiny.interrupted(train_dpo, 3, save_steps=2, **dpo)
    state = Path("out/checkpoint-3/state.pt")
    if damage == "zeros":
        content = state.read_bytes()
        state.write_bytes(content[:100_000] + bytes(4096) + content[104_096:])
    elif damage == "missing":
        state.unlink()
    else:
        for name in ("out/run.json", "out/checkpoint-3/run.json"):
            Path(name).write_text('{"align')
    tiny.train(train_dpo, **dpo)
    assert "checkpoint-3 is damaged" in (printed := capsys.readouterr().out)
    assert "resuming from out/checkpoint-2" in printed
    assert Path("out/damaged-checkpoint-3").is_dir()
    tiny.assert_same_run("out", "expected")


def test_every_step_trains(dpo):
    assert min(line["lr"] for line in tiny.train(train_dpo, **dpo)) > 0


def test_a_finished_run_goes_on_against_the_same_reference(dpo, capsys):
    options = dpo | {"lr_schedule": "constant", "warmup": 0, "merge": True}
    tiny.train(train_dpo, output="expected", **(options | {"max_steps": 7}))
    tiny.train(train_dpo, **options)
    assert "--max-steps was 4" in tiny.refusal(train_dpo, capsys, **(options | {"max_steps": 3}))
    tiny.interrupted(train_dpo, 5, **(options | {"max_steps": 7}))
    tiny.train(train_dpo, **(options | {"max_steps": 7}))
    assert tiny.column("loss") == pytest.approx(tiny.column("loss", "expected"), abs=1e-5)
    tiny.assert_close(tiny.weights("out/merged"), tiny.weights("expected/merged"), 1e-4)


def result_files():
    paths = [*Path("out/merged").iterdir(), Path("out/README.md"), Path("out/adapter_model.safetensors")]
    return {path: path.read_bytes() for path in paths}


def test_a_finished_result_stays_whole_while_its_run_goes_on_and_that_may_be_shortened(dpo, capsys):
    tiny.train(train_dpo, merge=True, **dpo)
    before = result_files()
    tiny.interrupted(train_dpo, 6, **(dpo | {"max_steps": 7000}))
    assert result_files() == before
    assert "holds this run, finished" in tiny.refusal(train_dpo, capsys, **dpo)
    assert "at least --max-steps 6" in tiny.refusal(train_dpo, capsys, **(dpo | {"max_steps": 5}))
    assert len(tiny.train(train_dpo, **(dpo | {"max_steps": 7}))) == 7
    assert "merged was the earlier result's, and is removed" in capsys.readouterr().out
    tiny.assert_close(tiny.weights(), tiny.weights("out/checkpoint-7"), 0)


@pytest.mark.parametrize("name", ["write_settings", "remove_whole", "write_files", "write_text"])
def test_a_run_that_goes_on_survives_a_kill_after_any_change_to_its_folder(dpo, name, monkeypatch):
    class Killed(BaseException):
        pass

    def dying(*inputs):
        result, calls[:] = function(*inputs), [*calls, None]
        if len(calls) == fatal:
            raise Killed
        return result

    tiny.train(train_dpo, merge=True, output="finished", **dpo)
    function, longer = getattr(common, name), dpo | {"max_steps": 5}
    for fatal in range(1, 4):
        calls = []
        shutil.copytree("finished", output := f"out-{fatal}")
        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(common, name, dying)
            tiny.train(train_dpo, output=output, **longer)
        tiny.train(train_dpo, output=output, merge=True, **longer)
        assert "Results at step 5" in Path(output, "README.md").read_text()
        tiny.assert_close(tiny.weights(output), tiny.weights(f"{output}/checkpoint-5"), 0)


class Files(http.server.BaseHTTPRequestHandler):
    """Serves the folders in hub/NAME/COMMIT, as the Hub does."""

    def do_GET(self):
        name, _, rest = self.path.removeprefix("/someone/").partition("/resolve/")
        revision, _, file = rest.partition("/")
        commit = self.server.main if revision == "main" else revision
        path = self.server.root / name / commit / file
        status = self.server.failing.get(f"{name}/{file}", 200 if file and path.is_file() else 404)
        content = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hash(content)}"', "Content-Length": len(content)}
        codes = {404: "EntryNotFound", 403: "GatedRepo"}
        for key, value in (headers | ({"X-Error-Code": codes[status]} if status in codes else {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.fixture
def hub(base, sft, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.root, server.main, server.failing = Path("hub").resolve(), "a" * 40, {}
        shutil.copytree(base, server.root / "base" / server.main)
        shutil.copytree(sft, server.root / "sft" / server.main)
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("cache").resolve()))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda _: None)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_hub_model_stays_at_its_commit(hub, dpo):
    tiny.train(train_dpo, output="expected", **dpo)
    tiny.interrupted(train_dpo, 2, **(dpo | {"base": "someone/base"}))
    hub.main = "b" * 40
    tiny.save_model(hub.root / "base" / hub.main, seed=5)
    tiny.train(train_dpo, **(dpo | {"base": "someone/base"}))
    tiny.assert_same_run("out", "expected")


@pytest.mark.parametrize(("status", "words"), [(503, "503"), (429, "429"), (403, "is gated")])
def test_a_failing_hub_is_not_a_missing_tokenizer(hub, dpo, status, words, capsys):
    hub.failing["sft/tokenizer_config.json"] = status
    assert words in tiny.refusal(train_dpo, capsys, sft_adapter="someone/sft", **dpo)


def test_a_cached_adapter_needs_no_hub(hub, dpo):
    tiny.train(train_dpo, sft_adapter="someone/sft", output="expected", **dpo)
    hub.shutdown()
    hub.server_close()
    tiny.train(train_dpo, sft_adapter="someone/sft", **dpo)
    tiny.assert_same_run("out", "expected")


@pytest.mark.parametrize("name", ["train_dpo", "train_ppo"])
def test_a_released_run_that_lacks_only_its_result_finishes(name):
    shutil.copytree(tiny.ROOT / "tests/released", ".", dirs_exist_ok=True)
    tiny.copy_checkpoint(name, 2, "out")
    settings, state = Path("out/checkpoint-2/run.json"), torch.load("out/checkpoint-2/state.pt")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"--max-steps": 2}))
    state["history"][-1] |= {"eval_loss": 0.5, "eval_reward": 0.5}
    torch.save(state, "out/checkpoint-2/state.pt")
    assert tiny.train(importlib.import_module(name), **(RUNS[name] | {"max_steps": 2}))[-1]["eval_count"] == 1


def test_a_longer_run_without_a_folder_names_the_one_that_it_could_continue(base, pairs, capsys):
    for steps in (1, 2):
        assert "To go on from" not in capsys.readouterr().out
        train_dpo.main(tiny.flags(base=base, data=pairs, output=None, max_steps=steps))
    (folder,) = (path.parent for path in Path("outputs").glob("*/checkpoint-1"))
    assert f"instead, add --output {folder}." in capsys.readouterr().out
