"""A tiny model that says what a test wants, with its own log-probabilities, and tools for it to call."""

import asyncio
import importlib.util
import json
import sqlite3
import threading
import time
from pathlib import Path

import numpy as np
import tiny

import common

CODES = 1024  # a draw times this is a token's id
RELEASED = threading.Event()
MEETING = threading.Barrier(2, timeout=20)


def trl_template(name):
    return (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text(
        encoding="utf-8"
    )


def save_model(path="base", template=None, **options):
    base = tiny.save_model(path, max_position_embeddings=4096, **options)
    if template:
        Path(base, "chat_template.jinja").write_text(trl_template(template), encoding="utf-8")
    return base


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def ids_of(text):
    return tiny.tokenizer().encode(f"{text}<|im_end|>")


def say_turns(monkeypatch, episodes):
    """Makes the built-in engine's episodes say these turns."""
    episodes = [[ids_of(turn) for turn in turns] for turns in episodes]
    draw_tokens, initialize, append = common.draw_tokens, common.Scheduler.__init__, common.Scheduler.append_replies

    def decoded_draws(logits, uniform, temperature, top_p):
        tokens = (uniform * CODES).long() % logits.shape[1]
        log_probs = (logits.float() / temperature).log_softmax(-1).gather(1, tokens[:, None])[:, 0]
        return tokens, log_probs, draw_tokens(logits, uniform, temperature, top_p)[2]

    def write_next_turns(scheduler, indices):
        for index in indices:
            dialogue = scheduler.rollouts[index].environment
            if dialogue:
                ids = np.array(episodes[index % len(episodes)][dialogue.counts["turns"]])
                room = scheduler.uniform[index, scheduler.lengths[index] :][: len(ids)]
                room[:] = ids[: len(room)] / CODES

    def initialized(scheduler, *inputs):
        initialize(scheduler, *inputs)
        write_next_turns(scheduler, range(len(scheduler.rollouts)))

    def appended(scheduler, indices):
        append(scheduler, indices)
        write_next_turns(scheduler, indices)

    monkeypatch.setattr(common, "draw_tokens", decoded_draws)
    monkeypatch.setattr(common.Scheduler, "__init__", initialized)
    monkeypatch.setattr(common.Scheduler, "append_replies", appended)


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Another.
    """
    return a + b


async def echo(text: str) -> str:
    """Echoes.

    Args:
        text: Any.
    """
    await asyncio.sleep(0)
    return bytes.fromhex(text).decode()


def hang() -> None:
    """Hangs."""
    time.sleep(600)


def leave() -> None:
    """Leaves."""
    raise SystemExit("gone")


def meet() -> str:
    """Returns once another call of it runs too."""
    MEETING.wait()
    return "met"


def wait() -> str:
    """Returns once `release` has been called."""
    return str(RELEASED.wait(20))


def release() -> str:
    """Lets `wait` return."""
    RELEASED.set()
    return "done"


def last_length(completions, **_):
    return [len(turns[-1]["content"]) + len(turns) for turns in completions]


def totals(environments, completions):
    return [-environment.total for environment in environments]


class Counter:
    """As TRL takes it. Its connection works only in the thread that made it."""

    def __init__(self):
        self.database = sqlite3.connect(":memory:")

    def reset(self, start, **_):
        self.total = start
        return f" Begin at {start}."

    def increase(self, step: int) -> int:
        """Counts on.

        Args:
            step: By how much.
        """
        (self.total,) = self.database.execute("SELECT ? + ?", (self.total, step)).fetchone()
        return self.total

    def _secret(self):
        raise AssertionError

    def get_reward(self):
        return self.database.execute("SELECT ?", (self.total,)).fetchone()[0]


class Parrot:
    """Answers every turn but "bad"."""

    def reset(self, **_):
        self.heard = []

    def respond(self, text):
        self.heard.append(text)
        return None if text == "bad" else f"the {len(self.heard)}"

    def get_reward(self):
        return len(self.heard) + len(self.heard[0]) / 100 if self.heard else 0
