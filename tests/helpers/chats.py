"""Small conversations, and the text that the reader makes of them."""

from pathlib import Path

import tiny
import trl

import common
import train_dpo

END = "<|im_end|>\n"
OPEN = "<|im_start|>assistant\n"


def turn(role, content, **extras):
    return {"role": role, "content": content, **extras}


def chatml(*turns):
    return "".join(f"<|im_start|>{role}\n{content}{END}" for role, content in turns) + OPEN


def items_of(source, tokenizer=None, data_kind=common.DataKind.PAIRS, **options):
    if isinstance(source, list) and isinstance(source[0], dict):
        source = tiny.write_jsonl("data.jsonl", source)
    data = common.with_lengths(train_dpo.RECIPE.parse(tiny.flags(data=source, **options)), 4096, 3072, 0.75).data
    common.set_template(tokenizer := tokenizer or tiny.tokenizer(), data)
    return common.Dataset(data, common.Chat(tokenizer, raw=data.raw), data_kind, None).items


def hold_out(items, fraction):
    is_held = common.choose_held_out(items.fact("key"), fraction)
    return items[~is_held], items[is_held]


def encode(source, tokenizer=None, **options):
    return [item.example for item in items_of(source, tokenizer, **options)]


def read(source, tokenizer=None, **options):
    tokenizer = tokenizer or tiny.tokenizer()
    return [
        [tokenizer.decode(ids) for ids in (pair.prompt, *pair.answers)] for pair in encode(source, tokenizer, **options)
    ]


Q, A, B = turn("user", "Q"), turn("assistant", "A"), turn("assistant", "B")
EARLIER = [turn("user", "q"), turn("assistant", "a")]
ANSWERS = {"chosen": "A", "rejected": "B"}
ONE, SYSTEM = chatml(("user", "Q")), chatml(("system", "S"), ("user", "Q"))
TWO = chatml(("user", "q"), ("assistant", "a"), ("user", "Q"))


def with_template(name, *specials):
    """A tokenizer that adds a BOS and has no pad token, with one of the real templates that TRL ships."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>", "extra_special_tokens": list(specials)})
    tokenizer.add_bos_token, tokenizer.pad_token = True, None
    tokenizer.chat_template = Path(trl.__file__).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()
    return tokenizer


STOP = "<|im_end|>"


def taught(records, tokenizer=None, **options):
    """Each taught stretch, with all that comes before it."""
    tokenizer, stretches = tokenizer or tiny.tokenizer(), []
    for item in items_of(records, tokenizer, common.DataKind.DEMONSTRATIONS, **options):
        ids, mask = (
            [*item.example.prompt, *item.example.answers[0]],
            [0] * len(item.example.prompt) + [*item.loss_mask, 0],
        )
        edges = [at for at in range(1, len(mask)) if mask[at] != mask[at - 1]]
        stretches += [(tokenizer.decode(ids[:a]), tokenizer.decode(ids[a:b])) for a, b in common.chunked(edges, 2)]
    return stretches
