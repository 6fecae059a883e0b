"""Reward functions as people write them: their forms, and whatever else their code does."""

import json
import runpy
import signal
import sys
import time
from pathlib import Path

import pytest
import tiny
import torch
from chats import ONE, Q

import common
import train_grpo

VERL_ROW = {"data_source": "sums", "prompt": [Q], "reward_model": {"ground_truth": "17"}, "extra_info": {"index": 4}}


@pytest.fixture
def grpo(base, pairs):
    options = {"base": base, "data": pairs, "batch_size": 4, "samples_per_prompt": 4, "max_new_tokens": 4, "lr": 1e-3}
    return options | {"max_steps": 2, "eval_fraction": 0, "reward_function": "mine.py:f"}


def rewards_of(code, options, **changes):
    Path("mine.py").write_text(code)
    tiny.train(train_grpo, **(options | changes))
    return [json.loads(line) for line in Path("out/rollouts.jsonl").read_text().splitlines()]


POOL = """
import multiprocessing, time
def work(text):
    return len(text)
def f(prompts, responses, records):
    with multiprocessing.get_context({method!r}).Pool(2) as pool:
        scores = pool.map(work, responses)
        pool.apply_async(time.sleep, (600,))  # a check that has timed out, and that leaving the pool must end
        time.sleep(0.05)
        return scores
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_reward_may_use_a_process_pool(grpo, method):
    rollouts = rewards_of(POOL.format(method=method), grpo)
    assert [each["reward"] for each in rollouts] == [len(each["response"]) for each in rollouts]


HANGING = """
import os, pathlib, re, time
os.chdir("/")
def f(completions, trainer_state):
    if trainer_state.global_step == 2 and not pathlib.Path({mended!r}).exists():
        print("hanging", flush=True)
        {hang}
    return list(map(len, completions))
"""


def hanging_run(grpo, hang, **constants):
    Path("mine.py").write_text(HANGING.format(mended=str(Path("mended").resolve()), hang=hang))
    Path("run.py").write_text(f"import common, train_grpo\nvars(common).update({constants})\ntrain_grpo.main()")
    process = tiny.launch(Path("run.py").resolve(), tiny.flags(**(grpo | {"max_steps": 3})))
    next(line for line in process.stdout if line.startswith("hanging"))
    return process


def test_a_reward_that_runs_very_long_is_named_and_saved_and_a_signal_ends_it(grpo):
    process = hanging_run(grpo, "time.sleep(600)", GRACE_SECONDS=0.3, LONG_SECONDS=0.1)
    assert "mine.py:f has been running for" in next(process.stdout)
    assert Path("out/checkpoint-2").exists()
    process.terminate()
    tiny.finish(process, 128 + signal.SIGTERM)

    Path("mended").touch()
    tiny.train(train_grpo, **(grpo | {"max_steps": 3}))
    tiny.train(train_grpo, output="expected", **(grpo | {"max_steps": 3}))
    tiny.assert_same_run("out", "expected")


def test_two_ctrl_cs_save_a_run_that_hangs_in_a_regular_expression(grpo):
    process = hanging_run(grpo, "re.match('(a+)+$', 'a' * 60 + 'b')")
    for _ in range(2):
        process.send_signal(signal.SIGINT)
        time.sleep(0.3)
    assert tiny.finish(process, 128 + signal.SIGINT).endswith("are saved. The same command resumes.\n")
    assert Path("out/checkpoint-2").exists()


def test_a_signal_before_a_hang_still_ends_it(grpo, monkeypatch):
    monkeypatch.setattr(common, "GRACE_SECONDS", 0.2)
    hang = "import signal; signal.raise_signal(signal.SIGTERM); time.sleep(60)"
    with pytest.raises(SystemExit, match="143"):
        rewards_of(HANGING.format(mended="never", hang=hang), grpo, max_steps=3)
    assert Path("out/checkpoint-2").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("sys.exit()", "failed with SystemExit"),
        ("return [1e200 * n for n in range(4)]", "at most 1e+12"),
        ("return [10**400] * 4", "at most 1e+12"),
    ],
)
def test_an_exit_or_a_huge_reward_is_an_error_that_keeps_the_steps(grpo, line, words, capsys):
    code = (
        f"import sys\ndef f(completions, trainer_state):\n  if trainer_state.global_step: {line}\n  return [0, 1, 2, 3]"
    )
    Path("mine.py").write_text(code)
    assert words in tiny.refusal(train_grpo, capsys, **grpo)
    assert Path("out/checkpoint-1").exists()


def test_an_error_inside_an_installed_library_quotes_the_users_own_line(grpo, monkeypatch, capsys):
    packages = Path(".venv/site-packages")
    packages.mkdir(parents=True)
    (packages / "a_checker.py").write_text("def check(text):\n    raise ValueError('unreadable')\n")
    monkeypatch.syspath_prepend(packages.resolve())
    Path("mine.py").write_text("import a_checker\ndef f(completions):\n    return a_checker.check(completions)\n")
    assert "unreadable at line 3 of mine.py" in tiny.refusal(train_grpo, capsys, **grpo)


def test_a_reward_keeps_its_own_directory_and_its_own_copy_of_the_data(grpo):
    Path("elsewhere").mkdir()
    Path("elsewhere/score").write_text("5")
    code = """
import os
os.chdir("elsewhere")
def f(prompts, completions, tags):
    assert all(len(each) == 1 for each in (*prompts, *tags))
    for each in (*prompts, *tags):
        each.append(each[0])
    return [int(open("score").read())] * len(prompts)
"""
    rollouts = rewards_of(code, grpo, data=tiny.write_jsonl("a.jsonl", [{"prompt": [Q], "tags": ["a"]}]))
    assert {(each["prompt"], each["reward"]) for each in rollouts} == {("Q", 5)}
    assert Path("out/checkpoint-2").exists()


FORMS = {
    "OpenRLHF": f"""
import re, torch
def f(queries, prompts, labels, **kwargs):
    assert prompts[0] == {ONE!r} and labels[0] == "17"
    rest = [query.removeprefix(prompt) for query, prompt in zip(queries, prompts)]
    lengths = [len(re.sub(r"<\\|\\w+\\|>", "", text)) for text in rest]
    return {{"rewards": torch.tensor(lengths), "scores": None, "extra_logs": {{}}}}
""",
    "verl": """
def f(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, ground_truth, extra_info) == ("sums", "17", {"index": 4})
    return {"score": len(solution_str), "acc": 0}
""",
    "verl's own checkers": "def f(solution_str, ground_truth, method='strict'): return len(solution_str)",
    "verl's batches": """
def f(data_sources, solution_strs, ground_truths, extra_infos, **kwargs):
    assert ground_truths == ["17"] * 4
    return list(map(len, solution_strs))
""",
}


@pytest.mark.parametrize("form", FORMS)
def test_other_libraries_forms_run_as_they_are(grpo, form):
    rollouts = rewards_of(FORMS[form], grpo, data=tiny.write_jsonl("a.jsonl", [VERL_ROW]))
    assert [each["reward"] for each in rollouts] == [len(each["response"]) for each in rollouts]


@pytest.mark.parametrize(
    "parameters",
    [
        "responses, prompts, records",
        "prompts, responses, labels",
        "text",
        "a, b, c, d",
        "prompts, completions, solution",
        "queries, responses, labels",
        "solution_str, answer",
        "prompts",
        "",
    ],
)
def test_a_signature_that_fits_no_form_is_refused_before_the_weights_load(grpo, parameters, monkeypatch, capsys):
    monkeypatch.delattr(common, "load_model")
    Path("mine.py").write_text(f"def f({parameters}): return [0] * 4")
    assert "fit no form" in tiny.refusal(train_grpo, capsys, **grpo)


@pytest.mark.parametrize("record", [VERL_ROW, {"problem": "Q", "reward_model": '{"Ground Truth": "17"}'}])
def test_a_module_gets_a_nested_column_under_the_name_that_it_asks_for(grpo, record, monkeypatch):
    """It reads `completions` as messages, as TRL's checkers do, whatever the prompt column holds."""
    Path("checks").mkdir()
    Path("checks/maths.py").write_text(
        "def f(completions, gold, **_):\n"
        "    return [int(each) + 0 * len(turns[0]['content']) for turns, each in zip(completions, gold)]"
    )
    for name in ("checks", "checks.maths"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    options = {"reward_function": "checks.maths:f", "columns": "gold=reward_model.ground_truth"}
    rollouts = rewards_of("", grpo, data=tiny.write_jsonl("a.jsonl", [record]), **options)
    assert {each["reward"] for each in rollouts} == {17}


def test_an_empty_first_response_does_not_hide_that_a_function_wants_messages(grpo, monkeypatch):
    monkeypatch.setattr(common.Chat, "decode_after", lambda *_: "")
    code = "def f(completions): return [len(turns[0]['role']) for turns in completions]"
    assert rewards_of(code, grpo, data=tiny.write_jsonl("a.jsonl", [{"prompt": "Q"}]))[0]["reward"] == len("assistant")


def test_one_ctrl_c_waits_for_a_slow_reward_where_a_process_cannot_save_alone(monkeypatch):
    monkeypatch.setattr(common, "GRACE_SECONDS", 0.05)
    requests = common.StopRequests(save=lambda: False)
    with requests.listening(), requests.watching("f"):
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.3)
    assert requests.number == signal.SIGINT


def test_one_of_trls_own_rewards_runs_by_its_module_name(grpo):
    assert {each["reward"] for each in rewards_of("", grpo, reward_function="trl.rewards:think_format_reward")} == {0}


def test_a_reward_file_never_hides_another_module(grpo):
    Path("json.py").write_text("import json\ndef f(completions): return [json.loads('3')] * 4")
    assert rewards_of("", grpo, reward_function="json.py:f")[0]["reward"] == 3
    assert sys.modules["json"] is json


@pytest.mark.parametrize(
    ("response", "answer", "reward"),
    [
        ("2", r"\frac{1}{2}", None),
        ("3", "(2, 3)", None),
        ("7", "seven", None),
        (r"\frac{1}{2}", 2, 0),
        ("1/2", 2, 0),
        ("x^2", 2, 0),
        (r"\boxed{2}", 2, 1),
        ("<think>Perhaps 7", 7, 0),
        ("<think>8</think>7", 7, 1),
        ("It is 72.", "48 + 24 = 72\n#### 72", 1),
    ],
)
def test_the_example_checks_plain_numbers_only(response, answer, reward):
    assert runpy.run_path(tiny.ROOT / "examples/rewards.py")["numeric_answer"]([response], [answer]) == [reward]


def test_the_example_gives_nothing_to_a_thought_that_the_prompt_opened(grpo):
    Path("t.jinja").write_text(tiny.tokenizer().chat_template + "{% if add_generation_prompt %}<think>{% endif %}")
    code = f"""
import runpy
check = runpy.run_path({str(tiny.ROOT / "examples/rewards.py")!r})["numeric_answer"]
def f(completions, final_answers): return check(["Perhaps 7"] * 4, [7] * 4, final_answers)
"""
    assert {each["reward"] for each in rewards_of(code, grpo, chat_template="t.jinja")} == {0}


def test_a_dry_run_says_that_a_reward_is_missing(base, pairs, capsys):
    train_grpo.main(["--base", base, "--data", pairs, "--dry-run"])
    assert "would be refused without a reward" in capsys.readouterr().out


def test_a_tensor_is_a_reward_only_with_one_entry():
    assert common.finite_reward(torch.tensor([2.0]), "f", "a sample") == 2
    with pytest.raises(common.UserError, match="must give finite numbers"):
        common.finite_reward(torch.ones(2), "f", "a sample")
