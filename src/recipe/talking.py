"""--chat and --prompt: a model's answers to what the user types."""

import contextlib

import numpy as np

from src.data.messages import Conversation, Message, message
from src.devices import pick_hardware
from src.errors import say
from src.model.checks import probe_tokens
from src.model.policy import Start, load_policy
from src.model.roles import Role
from src.model.sources import context_length
from src.options import Options
from src.output.merge import generation_settings
from src.output.report import LONG_ANSWER_TOKENS, greedy_answers, indented
from src.recipe.job import chat_source, load_chat, with_precision
from src.sequences import Tokens

CHAT_ANSWER_TOKENS = 1024
NEW_CHAT = "/new"


class Talk:
    def __init__(self, options: Options) -> None:
        start = Start.read(options.model)
        hardware = pick_hardware()
        self.chat = load_chat(chat_source(start), start.base, options.data)
        self.settings = generation_settings(start.base, self.chat)
        self.context = context_length(start.base.config)
        self.opening = [message("system", options.data.system_prompt)] if options.data.system_prompt else []
        self.has_adapter = bool(start.trained)  # only --adapter counts: the reference has --sft-adapter too
        options = with_precision(options, start.base, hardware)
        # SFT sets --lora-targets only after reading the data. Any targets will do, since a new LoRA changes no answer.
        options = options.fill(lora_targets="all-linear")
        self.policy, self.reference = load_policy(start, options, hardware.device, probe_tokens(self.chat.tokenizer))

    def prompt_ids(self, turns: list[Message]) -> Tokens:
        turns = self.opening + turns
        rendered = self.chat.render(Conversation(number=1, prompt=turns, answers=[], tools=None, record={}))
        return np.array(self.chat.with_bos(self.chat.encode_one(rendered), turns), np.int32)

    def answer(self, role: Role, turns: list[Message], length: int) -> str:
        """Returns a greedy answer of at most `length` tokens. `role` is the policy or the reference."""
        prompt = self.prompt_ids(turns)
        (ids,) = greedy_answers(role, [prompt], self.settings, length)
        return self.chat.without_answer_gap(turns, self.chat.decode_after(prompt, ids))

    def answer_once(self, text: str) -> None:
        """Prints the model's answer to the text. With an adapter, the reference's answer comes first."""
        roles = {"Reference": self.reference, "Adapter": self.policy} if self.has_adapter else {"Model": self.policy}
        for name, role in roles.items():
            say(f"{name}:\n{indented(self.answer(role, [message('user', text)], LONG_ANSWER_TOKENS))}")

    def converse(self) -> None:
        """Chats with the user in the terminal, until Ctrl-D or Ctrl-C."""
        say(f"Type a message. {NEW_CHAT} begins again, and Ctrl-D ends the chat.")
        turns: list[Message] = []
        with contextlib.suppress(EOFError, KeyboardInterrupt):
            while True:
                text = input("> ").strip()
                question = message("user", text)
                if text == NEW_CHAT:
                    turns = []
                elif len(self.prompt_ids([*turns, question])) >= self.context:
                    say(f"That doesn't fit the model's context of {self.context} tokens. {NEW_CHAT} begins again.")
                elif text:
                    answer = self.answer(self.policy, [*turns, question], CHAT_ANSWER_TOKENS)
                    turns += [question, message("assistant", answer)]
                    say(answer)
