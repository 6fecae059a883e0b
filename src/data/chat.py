"""From messages to the text and tokens that a model sees at inference."""

import contextlib
import copy
import datetime
import functools
import json
import re
from collections.abc import Collection
from typing import Any

from src.data.messages import LITERAL, Conversation, Message, Unusable, message
from src.data.template import ASKING, CALLING, RESULT, TRIAL_TOOL, Template
from src.errors import UserError, say
from src.sequences import Tokens

ESCAPE = "\ufdd0"  # a noncharacter. Inside a special token's text, it keeps the tokenizer from seeing that token
EMPTY_THOUGHT = re.compile(r"\s*(<think>\s*)?</think>\n*")
CONTENT_TAGS = re.compile("think|thought|channel|tool", re.IGNORECASE)  # a model writes these itself
CALL_ENDINGS = ("<|call|>", "<|tool_response>")  # with which some templates end a tool call


class Chat:
    MARK = "\ue000mark\ue000"  # private-use characters, to find where a template puts content

    def __init__(self, tokenizer: Any, *, raw: bool = False, date: str | None = None) -> None:
        """`date` is the day that a template prints."""
        self.tokenizer, self.raw = tokenizer, raw
        now = datetime.datetime.fromisoformat(date or datetime.date.today().isoformat())
        self.date = now.date().isoformat() if "strftime_now" in str(tokenizer.chat_template) and not raw else None
        self.templated = bool(tokenizer.chat_template) and not raw
        self.template = Template(tokenizer, now) if self.templated else None
        with_specials = tokenizer("a")["input_ids"]
        self.bos: list[int] = with_specials[:1] if with_specials[:1] == [tokenizer.bos_token_id] else []
        self.added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}

        self.header, self.end_of_turn, self.answer_gap = "", "", ""
        self.end_of_call = ""  # where it is another than the end of turn
        self.openings: tuple[str, ...] = ()
        frame = self.study_template() if self.templated else ""
        written_endings = self.end_of_turn + self.end_of_call
        self.endings = (tokenizer.eos_token, *(t.content for t in self.added.values() if t.content in written_endings))
        self.ending_ids = {tokenizer.convert_tokens_to_ids(token) for token in self.endings if token}
        self.controls = self.find_controls(frame)
        self.control_pattern = re.compile("|".join(map(re.escape, self.controls.values())) or "(?!)")

    def study_template(self) -> str:
        """Find what it writes around a turn. Returns a rendered exchange."""
        answer = message("assistant", self.MARK)
        try:
            before, shown, self.header = self.apply([message("user", self.MARK)], None, True).partition(self.MARK)
            whole = self.apply([ASKING, answer], None, False)
            if not shown:
                raise Unusable("the chat template leaves out a message's `content`")
        except Unusable as error:
            raise UserError(f"{error}. Pass a working --chat-template, or --raw.") from error
        opening, _, self.end_of_turn = whole.partition(self.MARK)
        gap = opening.removeprefix(self.apply([ASKING], None, True))
        self.answer_gap = gap if gap.isspace() else ""  # between the prompt and an answer
        self.openings = tuple(re.findall(r"<[^<>\s]+>|\[[A-Z_]+\]", before))
        if not self.end_of_turn:  # as in GLM, whose turns end with the token that opens the next
            self.end_of_turn = self.token_between([ASKING, answer], ASKING)
            self.end_of_call = self.end_of_turn and self.token_between([ASKING, CALLING], RESULT)
        return whole

    def token_between(self, turns: list[Message], following: Message) -> str:
        """The special token, if any, with which the template goes on after the turns' last word."""
        with contextlib.suppress(Unusable):
            last_line = self.apply(turns, [TRIAL_TOOL], False).splitlines()[-1][-len(self.MARK) :]
            rest = self.apply([*turns, following], [TRIAL_TOOL], True).rpartition(last_line)[2]
            return next((t.content for t in self.added.values() if t.special and rest.startswith(t.content)), "")
        return ""

    def find_controls(self, frame: str) -> dict[int, str]:
        """The tokens that give a conversation its structure, which only the template may write.

        Any other added token, such as a user's own <answer>, is that token in a message too, as it is in a server.
        """
        written = str(self.tokenizer.chat_template) + frame
        with contextlib.suppress(Unusable):  # some templates build their role tokens from parts
            if self.templated:
                written += self.apply([message("system", "?"), ASKING, CALLING, RESULT], [TRIAL_TOOL], True)
        named = {self.tokenizer.bos_token, self.tokenizer.eos_token, self.tokenizer.pad_token, self.tokenizer.unk_token}
        controls = {}
        for index, token in self.added.items():
            is_structure = token.content in named or token.content in (written if token.special else frame)
            if is_structure and len(token.content.strip()) > 1 and not CONTENT_TAGS.search(token.content):
                controls[index] = token.content
        return controls

    def has_option(self, name: str) -> bool:
        return bool(self.template and self.template.has_option(name))

    def extend_template(self, parts: Collection[str]) -> None:
        """Give the tokenizer, which is saved with the result, the template that data with these parts goes through."""
        if not self.template:
            return
        self.tokenizer.chat_template = self.template.to_save(parts)
        lacking = [part for part in parts if self.template.to_save([part]) != self.template.original]
        if lacking:
            say(
                f"The chat template has no place for {' or '.join(lacking)}. It is extended, and saved with the result."
            )

    def is_rendered(self, text: str) -> bool:
        text = text[:100].lstrip()
        if text.startswith(self.openings):
            return True
        if self.templated and re.match(r"(<s>|<bos>)?(<\|\w+\|>|<start_of_turn>|\[INST\])", text):
            if text.startswith("<|system|>") and "<|system|>" in str(self.tokenizer.chat_template):
                return True
            raise Unusable("text rendered with another model's template (--raw takes it as it is)")
        return False

    def apply(
        self, messages: list[Message], tools: list[Any] | None, open_answer: bool, options: dict[str, Any] | None = None
    ) -> str:
        assert self.template
        return self.template.render(messages, tools, open_answer=open_answer, options=options or {})

    @staticmethod
    def plain(messages: list[Message]) -> str:
        """Without a template: one turn as it is, several as a transcript."""
        if sum(turn["role"] != "system" for turn in messages) == 1:
            return "\n\n".join(turn["content"] for turn in messages)
        return "".join(f"{turn['role'].title()}: {turn['content']}\n\n" for turn in messages) + "Assistant:"

    def is_plain(self, prompt: list[Message]) -> bool:
        return not self.templated or prompt[-1]["role"] == LITERAL

    def escape(self, value: Any) -> Any:
        """Messages, tools or text, in which a control token is ordinary text."""
        if isinstance(value, str):
            return self.control_pattern.sub(lambda found: found[0][0] + ESCAPE + found[0][1:], value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(part) for key, part in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list) else value

    def render(self, conversation: Conversation, answer: Message | None = None) -> str:
        """The prompt up to the assistant's header or, with an answer, the whole conversation."""
        prompt, tools = conversation.prompt, conversation.tools
        messages = [*prompt, answer] if answer else prompt
        may_hold_controls = tools or any(
            len(turn) > 2 or self.control_pattern.search(turn["content"]) for turn in messages
        )
        if may_hold_controls and not self.raw and prompt[-1]["role"] != LITERAL:
            messages, tools = self.escape(messages), self.escape(tools)
        if not self.is_plain(prompt):
            return self.apply(messages, tools, answer is None, self.escape(conversation.template_options))
        return self.plain(messages[:-1]) + messages[-1]["content"] if answer else self.plain(messages)

    @functools.cached_property
    def unescaping_tokenizer(self) -> Any:
        """It removes ESCAPE after it has looked for control tokens, and before it splits the rest."""
        tokenizer = copy.deepcopy(self.tokenizer)
        parts = json.loads(tokenizer.backend_tokenizer.to_str())
        removal = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
        parts["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, [removal, parts["normalizer"]]))}
        for token in parts["added_tokens"]:
            token["normalized"] &= token["id"] not in self.controls
        tokenizer._tokenizer = type(tokenizer.backend_tokenizer).from_str(json.dumps(parts))
        return tokenizer

    def encode(self, texts: list[str], **options: Any) -> list[list[int]]:
        backend = None if options else getattr(self.tokenizer, "backend_tokenizer", None)
        options = {"add_special_tokens": False, "return_attention_mask": False} | options
        if backend:  # directly, it skips the offsets
            backend.no_truncation()
            backend.no_padding()
            encoded = [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
        else:
            encoded = self.tokenizer(texts, **options)["input_ids"] if texts else []
        for index in (index for index, text in enumerate(texts) if ESCAPE in text):
            encoded[index] = self.unescaping_tokenizer(texts[index], **options)["input_ids"]
        return encoded

    def decode_after(self, prompt: Tokens, response: Tokens) -> str:
        """Without control tokens. After the prompt's end, since some tokenizers drop a text's first space."""

        def decode(*parts: Tokens) -> str:
            ids = [index for part in parts for index in part.tolist() if index not in self.controls]
            return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

        lead, both = decode(prompt[-4:]), decode(prompt[-4:], response)
        return both.removeprefix(lead) if both.startswith(lead) else decode(response)

    def scored_text(self, conversation: Conversation, answer: Message) -> str:
        """As a reward model sees it: the whole conversation."""
        prompt = conversation.prompt
        is_rendered = prompt[-1]["role"] == LITERAL and self.is_rendered(prompt[-1]["content"])
        text = self.render(conversation, self.escape(answer))
        return text + self.end_of_turn if is_rendered else text

    def scored_ids(self, conversation: Conversation, texts: list[str], **options: Any) -> list[list[int]]:
        specials = self.is_plain(conversation.prompt) and not texts[0].startswith(self.tokenizer.bos_token or "\0")
        return self.encode(texts, add_special_tokens=specials, **options)

    def bare_content(self, conversation: Conversation, answer: Message) -> str:
        """Without an end of turn of its own."""
        content = answer["content"]
        while ending := next((ending for ending in self.endings if content.rstrip().endswith(ending)), None):
            content = content.rstrip().removesuffix(ending)
        if not content.strip() and "tool_calls" not in answer:
            raise Unusable("an empty answer")
        return content if self.is_plain(conversation.prompt) else without_gap(content)

    def answer_text(self, conversation: Conversation, prompt_text: str, answer: Message) -> str:
        """What follows the prompt, with one end of turn."""
        content, thought = self.bare_content(conversation, answer), answer.get("reasoning_content")
        inline = f"<think>\n{thought.strip()}\n</think>\n\n{content}" if thought else content
        if self.is_plain(conversation.prompt):
            text = self.plain_answer_text(conversation, prompt_text, inline)
        else:
            whole = self.render(conversation, answer | {"content": content})
            text = whole[len(prompt_text) :]
            if not whole.startswith(prompt_text) or self.loses_thought(
                self.escape(content), self.escape(thought), text
            ):
                text = self.generated_text(conversation, prompt_text, answer | {"content": inline})
        return text + self.missing_ending(text, answer)

    def plain_answer_text(self, conversation: Conversation, prompt_text: str, content: str) -> str:
        text = self.render(conversation, message("assistant", content))[len(prompt_text) :]
        if prompt_text.endswith("Assistant:") and not text[0].isspace():
            text = " " + text
        return text + self.end_of_turn if prompt_text.lstrip().startswith(self.openings) else text

    def generated_text(self, conversation: Conversation, prompt_text: str, answer: Message) -> str:
        """For a template that rewrites finished turns, as some do with thoughts. Inference sees `prompt_text`."""
        content = answer["content"]
        rest = self.calls_text(conversation, answer) if "tool_calls" in answer else self.end_of_turn
        if prompt_text.rstrip().endswith("<think>"):
            thinks = content.lstrip().startswith("<think>") or "</think>" in content
            content = content.lstrip().removeprefix("<think>").lstrip() if thinks else "\n</think>\n\n" + content
        return self.answer_gap + self.escape(content) + rest

    def missing_ending(self, text: str, answer: Message) -> str:
        is_call = "tool_calls" in answer
        if text.rstrip().endswith(self.endings) or (is_call and text.rstrip().endswith(CALL_ENDINGS)):
            return ""
        if is_call and self.end_of_call:
            return self.end_of_call
        return self.end_of_turn if self.end_of_turn in self.endings else self.tokenizer.eos_token

    def prefill_text(self, conversation: Conversation, prompt_text: str) -> str:
        """What follows the prompt before a sampled response, as with transformers' `continue_final_message`."""
        begun = message("assistant", conversation.prefill + self.MARK)
        return self.answer_text(conversation, prompt_text, begun).partition(self.MARK)[0]

    def calls_text(self, conversation: Conversation, answer: Message) -> str:
        """What the template writes for an answer's tool calls, up to the end of the turn."""
        render = functools.partial(self.render, conversation)
        answer = {key: value for key, value in answer.items() if key != "reasoning_content"}
        opening = render(message("assistant", self.MARK)).partition(self.MARK)[0]
        alone, after_content = (render(answer | {"content": content}) for content in ("", self.MARK))
        texts = [after_content.partition(self.MARK)[2]]
        if alone.startswith(opening):  # some templates write a call differently where no text comes before it
            texts.insert(1 if answer["content"] else 0, alone[len(opening) :])
        for text in texts:
            if str(answer["tool_calls"][0]["function"].get("name")) in text:
                return text
        raise Unusable("the chat template renders a tool call unlike its prompt")

    @staticmethod
    def loses_thought(content: str, own_thought: str | None, rendered: str) -> bool:
        if own_thought:
            return own_thought.strip() not in rendered
        thought, closed, _ = content.partition("</think>")
        if not closed:  # an unfinished one would be put after an empty one
            return content.lstrip().startswith("<think>")
        return thought.replace("<think>", "").strip() not in rendered.rpartition("</think>")[0]

    def answer_ids(self, prompt_texts: list[str], answer_texts: list[str]) -> list[list[int]]:
        """Each answer as it is tokenized after its prompt, of which the end is enough to tell.

        Where tokens merge across that border, the prompt keeps its own, as at inference. The answer is then
        tokenized after a line break, since at the start of a text some tokenizers add a space.
        """
        results: dict[int, list[int]] = {}
        for leads in ([text[-24:] for text in prompt_texts], ["\n"] * len(answer_texts), [""] * len(answer_texts)):
            todo = [index for index in range(len(answer_texts)) if index not in results]
            distinct = list({leads[index] for index in todo})
            lead_ids = dict(zip(distinct, self.encode(distinct), strict=True))
            joined = self.encode([leads[index] + answer_texts[index] for index in todo])
            for index, ids in zip(todo, joined, strict=True):
                lead = lead_ids[leads[index]]
                if ids[: len(lead)] == lead:
                    results[index] = ids[len(lead) :]
        return [results[index] for index in range(len(answer_texts))]

    def with_bos(self, ids: list[int], prompt: list[Message]) -> list[int]:
        """A template writes its own BOS. Other text gets the tokenizer's, once."""
        return self.bos + ids if self.is_plain(prompt) and ids[:1] != self.bos else ids


def without_gap(content: str) -> str:
    """The space after "Assistant:" goes, but not an indentation."""
    return re.sub(r"^ (?! )", "", content)


def without_thoughts(prompt: str, response: str) -> str:
    """What is left of a response after its thinking block, which the prompt may have opened."""
    *thoughts, answer = re.split(r"</think>|\[/THINK\]|<channel\|>|<\|channel\|>final(?:<\|message\|>)?", response)
    is_open = prompt.rstrip().endswith("<think>") or response.lstrip().startswith(("<think>", "[THINK]", "<|channel"))
    return answer.lstrip("\n") if thoughts else "" if is_open else response
