"""Reward functions for the tests' --reward-function."""

import json
import os
import random

calls = 0


def letter_a(prompts, responses, records):
    return [response.count("a") for response in responses]


def noisy(prompts, responses, records):
    return [len(response) / 10 + random.random() for response in responses]


def logged(prompts, responses, records):
    with open(f"calls-{os.environ.get('RANK', 0)}.jsonl", "a") as file:
        file.write(json.dumps([prompts, responses, records]) + "\n")
    return [len(response) for response in responses]


def nan_at_third_call(prompts, responses, records):
    global calls
    calls += 1
    return [float("nan") if calls == 3 else 1.0] * len(responses)


def too_short(prompts, responses, records):
    return [1.0]


def token_sum(completion_ids, **_):
    """In TRL's form, and it doesn't apply to some responses."""
    return [None if sum(ids) % 5 == 0 else sum(ids) % 7 for ids in completion_ids]


def low_ids(completion_ids):
    return [sum(index < 160 for index in ids) for ids in completion_ids]
