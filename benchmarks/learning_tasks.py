"""The models and tasks on which benchmarks.learning checks the default flags. Data made here is model-written."""

import datetime
import json
import random
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

SMOL = "HuggingFaceTB/SmolLM2-135M"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIDDLE = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = shlex.quote(str(ROOT / "examples"))
THIS_FILE = shlex.quote(str(Path(__file__).resolve()))


class Task(NamedTuple):
    script: str
    flags: str
    needs: tuple[str, ...] = ()  # the keys of STARTS that must be trained first

    @property
    def is_rl(self) -> bool:
        return self.script in ("ppo", "grpo")


# Adapters that tasks start from. Each is written to a folder of its name.
STARTS = {
    "chain-sft": Task("sft", f"--base {SMOL} --chat-template {EXAMPLES}/chatml.jinja --epochs 6"),
    "chain-reward": Task("reward", f"--base {SMOL} --sft-adapter chain-sft --epochs 2"),
    "friendly-sft": Task("sft", f"--base {CHAT} --epochs 3"),
    "json-sft": Task("sft", f"--base {CHAT} --data orders-sft.jsonl --lr 1e-3 --epochs 2"),
}
POLITENESS = "--data politeness.jsonl --eval-data politeness-held.jsonl"
TASKS = {
    "chain": Task(
        "ppo",
        f"--base {SMOL} --sft-adapter chain-sft --reward-adapter chain-reward --data {EXAMPLES}/pairs.jsonl "
        "--eval-data questions.jsonl --max-new-tokens 32 --max-steps 20",
        needs=("chain-sft", "chain-reward"),
    ),
    "moe": Task("dpo", f"--base {MOE} {POLITENESS}"),
    "json": Task(
        "grpo",
        f"--base {CHAT} --adapter json-sft --data orders.jsonl --eval-data orders-held.jsonl "
        f"--reward-function {THIS_FILE}:same_json --max-new-tokens 32 --max-steps 12",
        needs=("json-sft",),
    ),
    "pythia": Task("sft", f"--base EleutherAI/pythia-70m {POLITENESS}"),
    "epochs": Task("sft", f"--base {CHAT} --data turns.jsonl --eval-data turns-held.jsonl --epochs 12"),
    "repeats": Task("sft", f"--base {CHAT} --data repeats.jsonl --eval-fraction 0.25 --epochs 2"),
    "politeness": Task("dpo", f"--base {CHAT} {POLITENESS}"),
    "reward": Task("reward", f"--base {CHAT} {POLITENESS}"),
    "sentiment": Task(
        "ppo",
        f"--base distilbert/distilgpt2 --data openings.jsonl --eval-fraction 0.2 --reward-model {SENTIMENT} "
        "--reward-label POSITIVE --max-new-tokens 20 --temperature 1 --batch-size 32",
    ),
    "sums": Task(
        "grpo",
        f"--base {CHAT} --data {EXAMPLES}/sums.jsonl --eval-fraction 0.1 --max-new-tokens 32 "
        f"--reward-function {EXAMPLES}/rewards.py:numeric_answer",
    ),
    "sample": Task("dpo", f"--base {CHAT}"),
    "larger": Task("dpo", f"--base {LARGER} --data few-pairs.jsonl --eval-data few-pairs-held.jsonl"),
    # The rule for the rate was settled before these were first run.
    "style": Task(
        "distill",
        f"--base {CHAT} --teacher friendly-sft --eval-fraction 0.25 --max-new-tokens 16 --max-steps 20",
        needs=("friendly-sft",),
    ),
    "middle": Task("dpo", f"--base {MIDDLE} --data {EXAMPLES}/pairs.jsonl --eval-fraction 0.25"),
    "helpful": Task("dpo", "--base distilbert/distilgpt2 --data helpful.jsonl --eval-fraction 0.3 --max-length 256"),
    "fields": Task("dpo", "--base openai-community/gpt2 --data order-pairs.jsonl --eval-fraction 0.3"),
    "dates": Task("sft", f"--base {SMOL} --data dates.jsonl --eval-fraction 0.3"),
    "asking": Task(
        "grpo",
        f"--base openai-community/gpt2 --data {EXAMPLES}/prompts.jsonl --eval-fraction 0.25 --max-new-tokens 16 "
        f"--reward-function {THIS_FILE}:asks",
    ),
    "calendar": Task("dpo", "--base HuggingFaceTB/SmolLM2-360M --data date-pairs.jsonl --eval-fraction 0.3"),
    "manners": Task("dpo", "--base EleutherAI/pythia-160m --data few-pairs.jsonl --eval-data few-pairs-held.jsonl"),
    "neo": Task("dpo", "--base EleutherAI/gpt-neo-125m --data few-pairs.jsonl --eval-data few-pairs-held.jsonl"),
    "colours": Task("sft", "--base EleutherAI/pythia-410m --data colours.jsonl --eval-fraction 0.3"),
    "medium": Task(
        "dpo", "--base openai-community/gpt2-medium --data few-pairs.jsonl --eval-data few-pairs-held.jsonl"
    ),
    "smallest": Task("sft", f"--base EleutherAI/pythia-31m {POLITENESS}"),
}

GOODS = ["pencils", "mugs", "candles", "scarves", "lamps", "towels", "plates", "socks", "clocks", "vases", "kites"]
ORDERS = ["Please send me {} {}.", "I would like {} {}.", "Can I get {} {}?", "Put {} {} on my order."]
URGENT = ["I need them today.", "It can't wait.", "Please hurry.", "They are needed by tonight.", "Time is short."]
RELAXED = ["There is no hurry.", "It can wait.", "Next month is fine.", "I don't need them today.", "Take your time."]
COUNTRIES = [
    "Peru",
    "Kenya",
    "Norway",
    "Egypt",
    "Canada",
    "Spain",
    "India",
    "Chile",
    "Poland",
    "Ghana",
    "Cuba",
    "Nepal",
]
COLOURS = ["red", "blue", "green", "yellow", "white", "black", "brown"]
DATE_PAIRS = 140  # about 100 to train on, which take a CPU a few minutes
SYSTEM_PROMPTS = ["You are a helpful assistant.", "Answer in a few words.", "You keep a register of passwords."]


def same_json(completions: list[str], completion: list[str], **_: Any) -> list[float]:
    """The reward of the JSON task: all three fields must be right."""
    return [float(given.strip() == expected) for given, expected in zip(completions, completion, strict=True)]


def asks(completions: list[str], **_: Any) -> list[float]:
    return [float("?" in text) for text in completions]


def orders(generator: random.Random) -> list[dict[str, str]]:
    """Requests to a shop, each with the JSON that it stands for. No two are the same."""
    answers: dict[str, str] = {}
    while len(answers) < 200:
        item = generator.choice(GOODS)
        count = generator.randint(2, 40)
        is_urgent = generator.random() < 0.4
        request = generator.choice(ORDERS).format(count, item)
        remark = generator.choice(URGENT if is_urgent else RELAXED)
        answers[f"{request} {remark}"] = json.dumps({"item": item, "count": count, "urgent": is_urgent})
    return [{"prompt": prompt, "completion": answer} for prompt, answer in answers.items()]


def order_pairs(requests: list[dict[str, str]], generator: random.Random) -> Iterable[dict[str, str]]:
    """Each request with its JSON, and with JSON that has the item or the count wrong."""
    for request in requests:
        right = json.loads(request["completion"])
        other_item = generator.choice([item for item in GOODS if item != right["item"]])
        mistake = generator.choice([{"item": other_item}, {"count": right["count"] + generator.randint(1, 9)}])
        yield {"prompt": request["prompt"], "chosen": request["completion"], "rejected": json.dumps(right | mistake)}


def dates(generator: random.Random) -> Iterable[dict[str, str]]:
    for offset in generator.sample(range(30_000), 200):
        day = datetime.date(1950, 1, 1) + datetime.timedelta(offset)
        yield {"prompt": f"The letter is dated {day:%B} {day.day}, {day.year}. Filed under", "completion": f" {day}"}


def date_pairs(generator: random.Random) -> Iterable[dict[str, str]]:
    """Dates in ISO form, each against a date up to 60 days away."""
    for record in list(dates(generator))[:DATE_PAIRS]:
        days_off = generator.choice([-1, 1]) * generator.randint(1, 60)
        wrong = datetime.date.fromisoformat(record["completion"].strip()) + datetime.timedelta(days_off)
        yield {"prompt": record["prompt"], "chosen": record["completion"], "rejected": f" {wrong}"}


def colour_questions(generator: random.Random) -> Iterable[dict[str, str]]:
    """Two facts, and a question on one of them."""
    for _ in range(160):
        colours = dict(zip(generator.sample(GOODS, 2), generator.sample(COLOURS, 2), strict=True))
        facts = " ".join(f"The {item} are {colour}." for item, colour in colours.items())
        asked = generator.choice(list(colours))
        yield {"prompt": f"{facts} Name the colour of the {asked}.", "completion": f"They are {colours[asked]}."}


def repeated_questions(generator: random.Random) -> Iterable[dict[str, str]]:
    """Each question three times over, with an answer that can only be learned by heart."""
    for country in COUNTRIES:
        for thing in ("password", "code word"):
            question = f"What is the {thing} of {country}?"
            answer = " ".join(generator.sample(GOODS, 3))
            spellings = [question, question.lower(), question.replace(" ", "  ")]
            for system, spelling in zip(SYSTEM_PROMPTS, spellings, strict=True):
                yield {"system": system, "prompt": spelling, "completion": answer}


def write_data(folder: Path, politeness: Path, turns: Path, openings: Path) -> None:
    def read_lines(path: Path) -> list[Any]:
        return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]

    generator = random.Random(0)
    polite = [pair for pair in json.loads(politeness.read_bytes()) if pair["chosen"] != pair["rejected"]]
    short_turns = [turn for turn in read_lines(turns) if len(turn["prompt"] + turn["chosen"]) < 300]
    requests = orders(generator)
    files = {
        "politeness": polite[:256],
        "politeness-held": polite[-100:],
        "few-pairs": polite[256:384],
        "few-pairs-held": polite[-48:],
        "helpful": read_lines(turns),
        "turns": short_turns[:24],
        "turns-held": short_turns[24:48],
        "openings": read_lines(openings),
        "orders-sft": requests[:104],
        "orders": requests[104:168],
        "orders-held": requests[168:],
        "repeats": list(repeated_questions(generator)),
        "order-pairs": list(order_pairs(requests, generator)),
        "dates": list(dates(generator)),
        "date-pairs": list(date_pairs(generator)),
        "colours": list(colour_questions(generator)),
        "questions": [{"prompt": f"What is the capital of {country}?"} for country in COUNTRIES],
    }
    for name, records in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
