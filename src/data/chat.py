"""From messages to the text and tokens that a model sees at inference.

A control token is a token that only the template may write, such as <|im_start|>. A prompt is plain if it doesn't go
through a template. A thought is the text of a thinking block. A message with the role LITERAL is text that must reach
the model as it is, such as a prompt that came already rendered. ASKING, CALLING and RESULT are dummy turns for trying a
template out: a question, a call of TRIAL_TOOL and the call's result. Raising `Unusable` drops the record at hand.
"""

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

ESCAPE = "\ufdd0"  # a Unicode noncharacter. The tokenizer doesn't see a special token with ESCAPE inside
EMPTY_THOUGHT = re.compile(r"\s*(<think>\s*)?</think>\n*")
CONTENT_TAGS = re.compile("think|thought|channel|tool", re.IGNORECASE)  # a model writes these itself
CALL_ENDINGS = ("<|call|>", "<|tool_response>")  # with which some templates end a tool call
MATCHES_NOTHING = "(?!)"
TEMPLATE_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")  # as <|im_start|> or [INST]
KNOWN_OPENING = re.compile(r"(<s>|<bos>)?(<\|\w+\|>|<start_of_turn>|\[INST\])")  # of text in any common template
OPENING_CHARACTERS = 100  # this much of a text's start tells whether the text is already rendered
ONE_LEADING_SPACE = re.compile(r"^ (?! )")
THOUGHT_STARTS = ("<think>", "[THINK]", "<|channel")
THOUGHT_ENDS = ("</think>", "[/THINK]", "<channel|>", "<|channel|>final<|message|>", "<|channel|>final")
THOUGHT_END = re.compile("|".join(map(re.escape, THOUGHT_ENDS)))
THOUGHT_OPENING = 8  # tokens at a prompt's end, in which a template may have opened a thought
# This much of a prompt's end decides how the following text is tokenized and decoded.
BORDER_CHARACTERS = 24
BORDER_TOKENS = 4


def escape_matches(tokens: re.Pattern[str], text: str) -> str:
    """Puts ESCAPE after the first character of each match of `tokens` in the text."""
    return tokens.sub(lambda found: found[0][0] + ESCAPE + found[0][1:], text)


class Chat:
    MARK = "\ue000mark\ue000"  # private-use characters, to find where a template puts content

    def __init__(self, tokenizer: Any, *, raw: bool = False, date: str | None = None) -> None:
        """With `raw`, the chat template is not used. `date` is the day that a template prints, by default today."""
        self.tokenizer = tokenizer
        self.raw = raw
        self.templated = bool(tokenizer.chat_template) and not raw
        now = datetime.datetime.fromisoformat(date or datetime.date.today().isoformat())
        prints_date = self.templated and "strftime_now" in str(tokenizer.chat_template)
        self.date = now.date().isoformat() if prints_date else None
        self.template = Template(tokenizer, now) if self.templated else None
        first_id = tokenizer("a")["input_ids"][:1]
        self.bos: list[int] = first_id if first_id == [tokenizer.bos_token_id] else []  # if the tokenizer adds a BOS
        self.added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}

        # What the template writes, as `study_template` finds it.
        self.header = ""  # from the end of the user's text to the start of the assistant's
        self.answer_gap = ""  # between the prompt and an answer
        self.end_of_turn = ""
        self.end_of_call = ""  # what ends a tool call, in a template that doesn't use `end_of_turn` there
        self.openings: tuple[str, ...] = ()  # the tags before the user's first text
        exchange = self.study_template() if self.templated else ""

        written = self.end_of_turn + self.end_of_call
        written_endings = [token.content for token in self.added.values() if token.content in written]
        self.endings = (tokenizer.eos_token, *written_endings)  # the tokens that can end an answer
        self.ending_ids = {tokenizer.convert_tokens_to_ids(token) for token in self.endings if token}
        self.controls = self.find_controls(exchange)
        self.control_pattern = re.compile("|".join(map(re.escape, self.controls.values())) or MATCHES_NOTHING)

    def study_template(self) -> str:
        """Finds what the template writes around a turn. Returns a rendered question and answer."""
        answer = message("assistant", self.MARK)
        try:
            prompt = self.apply([message("user", self.MARK)], tools=None, open_answer=True)
            before_question, _, self.header = prompt.partition(self.MARK)
            exchange = self.apply([ASKING, answer], tools=None, open_answer=False)
            if self.MARK not in prompt:
                raise Unusable("the chat template leaves out a message's `content`")
        except Unusable as error:
            raise UserError(f"{error}. Pass a working --chat-template, or --raw.") from error
        before_answer, _, self.end_of_turn = exchange.partition(self.MARK)
        gap = before_answer.removeprefix(self.apply([ASKING], tools=None, open_answer=True))
        self.answer_gap = gap if gap.isspace() else ""
        self.openings = tuple(TEMPLATE_TAG.findall(before_question))
        if not self.end_of_turn:  # as in GLM, where the token that opens a turn also ends the previous turn
            self.end_of_turn = self.token_between([ASKING, answer], ASKING)
            if self.end_of_turn:
                self.end_of_call = self.token_between([ASKING, CALLING], RESULT)
        return exchange

    def token_between(self, turns: list[Message], following: Message) -> str:
        """Returns the special token that the template writes between `turns` and `following`, or "" if none."""
        with contextlib.suppress(Unusable):
            last_line = self.apply(turns, [TRIAL_TOOL], open_answer=False).splitlines()[-1]
            # The end of `turns` is found in the longer text by its last characters: MARK, or the end of a tool call.
            tail = last_line[-len(self.MARK) :]
            _, _, rest = self.apply([*turns, following], [TRIAL_TOOL], open_answer=True).rpartition(tail)
            for token in self.added.values():
                if token.special and rest.startswith(token.content):
                    return token.content
        return ""

    def find_controls(self, exchange: str) -> dict[int, str]:
        """Returns the control tokens by id: the added tokens that give a conversation its structure.

        Other added tokens, such as a user's own <answer>, are never escaped. So in a message they keep their ids, as
        they do in a server. `exchange` is a rendered question and answer.
        """
        source_and_trials = str(self.tokenizer.chat_template) + exchange
        if self.templated:  # some templates build their role tokens from parts
            every_role = [message("system", "?"), ASKING, CALLING, RESULT]
            with contextlib.suppress(Unusable):
                source_and_trials += self.apply(every_role, [TRIAL_TOOL], open_answer=True)
        named = {self.tokenizer.bos_token, self.tokenizer.eos_token, self.tokenizer.pad_token, self.tokenizer.unk_token}
        controls = {}
        for index, token in self.added.items():
            # A token that isn't marked as special may be ordinary content, so it must appear in `exchange` itself.
            searched_text = source_and_trials if token.special else exchange
            is_structure = token.content in named or token.content in searched_text
            can_be_escaped = len(token.content.strip()) > 1  # ESCAPE goes between two of its characters
            if is_structure and can_be_escaped and not CONTENT_TAGS.search(token.content):
                controls[index] = token.content
        return controls

    def has_option(self, name: str) -> bool:
        """Whether the template has a variable of this name, such as `enable_thinking`."""
        return bool(self.template and self.template.has_option(name))

    def extend_template(self, parts: Collection[str]) -> None:
        """Extends the tokenizer's template to have a place for these parts, such as tools or a system message.

        The tokenizer is saved with the trained model, so a server renders conversations as training did.
        """
        if not self.template:
            return
        self.tokenizer.chat_template = self.template.to_save(parts)
        lacking = [part for part in parts if self.template.to_save([part]) != self.template.original]
        if lacking:
            say(
                f"The chat template has no place for {' or '.join(lacking)}. It is extended, and saved with the result."
            )

    def has_own_opening(self, text: str) -> bool:
        """Whether the text begins with one of this chat template's tags."""
        text = text[:OPENING_CHARACTERS].lstrip()
        # `openings` come from a prompt without a system message, so they may lack the template's own system tag.
        has_system_tag = self.templated and "<|system|>" in str(self.tokenizer.chat_template)
        return text.startswith(self.openings) or (has_system_tag and text.startswith("<|system|>"))

    def is_rendered(self, text: str) -> bool:
        """Whether the text has already been through this chat template. Text from another template is refused."""
        if self.has_own_opening(text):
            return True
        if self.templated and KNOWN_OPENING.match(text[:OPENING_CHARACTERS].lstrip()):
            raise Unusable("text rendered with another model's template (--raw takes it as it is)")
        return False

    def apply(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        *,
        open_answer: bool,
        options: dict[str, Any] | None = None,
    ) -> str:
        """Renders messages through the template. `open_answer` is transformers' `add_generation_prompt`."""
        assert self.template
        return self.template.render(messages, tools, open_answer=open_answer, options=options or {})

    @staticmethod
    def plain(messages: list[Message]) -> str:
        """Renders messages without a template: one turn as it is, and several as a transcript."""
        if sum(turn["role"] != "system" for turn in messages) == 1:
            return "\n\n".join(turn["content"] for turn in messages)
        return "".join(f"{turn['role'].title()}: {turn['content']}\n\n" for turn in messages) + "Assistant:"

    def is_plain(self, prompt: list[Message]) -> bool:
        """Whether the prompt reaches the model without going through a chat template."""
        return not self.templated or prompt[-1]["role"] == LITERAL

    def escape(self, value: Any) -> Any:
        """Marks the control tokens in messages, tools or text, so that they are tokenized as ordinary text."""
        if isinstance(value, str):
            return escape_matches(self.control_pattern, value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(part) for key, part in value.items()}
        if isinstance(value, list):
            return [self.escape(part) for part in value]
        return value

    def may_hold_controls(self, messages: list[Message]) -> bool:
        """Whether the messages may need `escape`. A turn with fields beyond role and content always may."""
        return any(len(turn) > 2 or self.control_pattern.search(turn["content"]) for turn in messages)

    def render(self, conversation: Conversation, answer: Message | None = None) -> str:
        """Renders the prompt up to the assistant's header or, with an answer, the whole conversation."""
        prompt = conversation.prompt
        tools = conversation.tools
        messages = [*prompt, answer] if answer else prompt
        is_verbatim = self.raw or prompt[-1]["role"] == LITERAL
        if not is_verbatim and (tools or self.may_hold_controls(messages)):
            messages = self.escape(messages)
            tools = self.escape(tools)
        if not self.is_plain(prompt):
            options = self.escape(conversation.template_options)
            return self.apply(messages, tools, open_answer=answer is None, options=options)
        if answer:
            return self.plain(messages[:-1]) + messages[-1]["content"]
        return self.plain(messages)

    @functools.cached_property
    def unescaping_tokenizer(self) -> Any:
        """A copy of the tokenizer that looks for control tokens, then removes ESCAPE, and then splits the text."""
        tokenizer = copy.deepcopy(self.tokenizer)
        parts = json.loads(tokenizer.backend_tokenizer.to_str())
        removal = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
        normalizers = [removal]
        if parts["normalizer"]:
            normalizers.append(parts["normalizer"])
        parts["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        # A `normalized` token is looked for after the normalizer has removed ESCAPE, so it would be found again.
        for token in parts["added_tokens"]:
            if token["id"] in self.controls:
                token["normalized"] = False
        tokenizer._tokenizer = type(tokenizer.backend_tokenizer).from_str(json.dumps(parts))
        return tokenizer

    def encode(self, texts: list[str], **options: Any) -> list[list[int]]:
        """Tokenizes the texts, by default without adding special tokens. Escaped control tokens become plain text."""
        backend = None if options else getattr(self.tokenizer, "backend_tokenizer", None)
        settings = {"add_special_tokens": False, "return_attention_mask": False} | options
        if backend:  # the Rust tokenizer is faster when called directly, since it then skips the offsets
            backend.no_truncation()
            backend.no_padding()
            encoded = [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
        elif texts:
            encoded = self.tokenizer(texts, **settings)["input_ids"]
        else:
            encoded = []
        for index, text in enumerate(texts):
            if ESCAPE in text:
                encoded[index] = self.unescaping_tokenizer(text, **options)["input_ids"]
        return encoded

    def encode_one(self, text: str) -> list[int]:
        return self.encode([text])[0]

    def last_text(self, prompt: Tokens) -> str:
        """Decodes enough of a prompt's end to show whether the template has opened a thought there."""
        return self.tokenizer.decode(prompt[-THOUGHT_OPENING:])

    def decode_after(self, prompt: Tokens, response: Tokens) -> str:
        """Decodes a response without its control tokens.

        The response is decoded together with the prompt's end, since some tokenizers drop a text's first space.
        """

        def decode(ids: list[int]) -> str:
            kept = [token_id for token_id in ids if token_id not in self.controls]
            return self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)

        lead_ids = prompt[-BORDER_TOKENS:].tolist()
        lead = decode(lead_ids)
        both = decode(lead_ids + response.tolist())
        if both.startswith(lead):
            return both.removeprefix(lead)
        return decode(response.tolist())

    def without_answer_gap(self, prompt: list[Message], response: str) -> str:
        """Removes a sampled response's first space if the template writes that space, as in "Assistant: Hi"."""
        return without_gap(response) if self.answer_gap and not self.is_plain(prompt) else response

    def scored_text(self, conversation: Conversation, answer: Message) -> str:
        """Renders the whole conversation, as a reward model sees it."""
        prompt = conversation.prompt
        is_rendered = prompt[-1]["role"] == LITERAL and self.is_rendered(prompt[-1]["content"])
        # The answer is escaped here, since `render` escapes nothing with `raw` or after a LITERAL prompt.
        text = self.render(conversation, self.escape(answer))
        return text + self.end_of_turn if is_rendered else text

    def scored_ids(self, conversation: Conversation, texts: list[str], **options: Any) -> list[list[int]]:
        """Tokenizes results of `scored_text`. Plain text without a BOS gets the tokenizer's special tokens."""
        has_bos = texts[0].startswith(self.tokenizer.bos_token or "\0")  # false if the tokenizer has no BOS
        lacks_specials = self.is_plain(conversation.prompt) and not has_bos
        return self.encode(texts, add_special_tokens=lacks_specials, **options)

    def ending_of(self, text: str) -> str | None:
        """Returns the EOS or end-of-turn token with which the text ends, or None."""
        text = text.rstrip()
        for ending in self.endings:
            if text.endswith(ending):
                return ending
        return None

    def bare_content(self, conversation: Conversation, answer: Message) -> str:
        """Returns the answer's text without any end-of-turn tokens that the data has put after it."""
        content = answer["content"]
        while ending := self.ending_of(content):
            content = content.rstrip().removesuffix(ending)
        if not content.strip() and "tool_calls" not in answer:
            raise Unusable("an empty answer")
        return content if self.is_plain(conversation.prompt) else without_gap(content)

    def answer_text(self, conversation: Conversation, prompt_text: str, answer: Message) -> str:
        """Renders the text that follows `prompt_text` for this answer, with exactly one end of turn.

        After a plain prompt the answer is appended. Otherwise its text is cut from the rendered conversation or, if the
        template then changes the prompt or loses the thought, built by `generated_text`.
        """
        content = self.bare_content(conversation, answer)
        thought = answer.get("reasoning_content")
        with_thought = content
        if thought:
            with_thought = f"<think>\n{thought.strip()}\n</think>\n\n{content}"
        if self.is_plain(conversation.prompt):
            text = self.plain_answer_text(conversation, prompt_text, with_thought)
        else:
            whole = self.render(conversation, answer | {"content": content})
            text = whole[len(prompt_text) :]
            rewrites_prompt = not whole.startswith(prompt_text)
            loses_thought = self.loses_thought(self.escape(content), self.escape(thought), text)  # `text` is escaped
            if rewrites_prompt or loses_thought:
                text = self.generated_text(conversation, prompt_text, answer | {"content": with_thought})
        return text + self.missing_ending(text, answer)

    def plain_answer_text(self, conversation: Conversation, prompt_text: str, content: str) -> str:
        """Renders the answer to a plain prompt. If the prompt came already rendered, an end of turn is added."""
        text = self.render(conversation, message("assistant", content))[len(prompt_text) :]
        if prompt_text.endswith("Assistant:") and not text[0].isspace():
            text = " " + text
        return text + self.end_of_turn if self.has_own_opening(prompt_text) else text

    def generated_text(self, conversation: Conversation, prompt_text: str, answer: Message) -> str:
        """Builds the answer's text as the model would generate it after `prompt_text` at inference.

        This is for a template that rewrites finished turns, for example by dropping their thoughts.
        """
        content = answer["content"]
        rest = self.calls_text(conversation, answer) if "tool_calls" in answer else self.end_of_turn
        if prompt_text.rstrip().endswith("<think>"):  # the prompt has opened a thought, which the answer must close
            if content.lstrip().startswith("<think>") or "</think>" in content:
                content = content.lstrip().removeprefix("<think>").lstrip()
            else:
                content = "\n</think>\n\n" + content
        return self.answer_gap + self.escape(content) + rest

    def missing_ending(self, text: str, answer: Message) -> str:
        """Returns the token that must be added to end the answer's text, or "" if the text already has an ending."""
        is_call = "tool_calls" in answer
        if text.rstrip().endswith(self.endings) or (is_call and text.rstrip().endswith(CALL_ENDINGS)):
            return ""
        if is_call and self.end_of_call:
            return self.end_of_call
        is_one_ending_token = self.end_of_turn in self.endings  # rather than plain text, or a token with more text
        return self.end_of_turn if is_one_ending_token else self.tokenizer.eos_token

    def prefill_text(self, conversation: Conversation, prompt_text: str) -> str:
        """Renders the prefill: the given start of an answer, from which sampling goes on after `prompt_text`.

        This is like transformers' `continue_final_message`.
        """
        begun = message("assistant", conversation.prefill + self.MARK)
        return self.answer_text(conversation, prompt_text, begun).partition(self.MARK)[0]

    def calls_text(self, conversation: Conversation, answer: Message) -> str:
        """Returns what the template writes for an answer's tool calls, up to the end of the turn.

        Some templates write calls differently in an answer without text. So the calls are rendered in two forms, after
        text and alone, and the form that fits the answer is tried first. A form must show the first tool's name.
        """
        answer = {key: value for key, value in answer.items() if key != "reasoning_content"}
        before_answer, _, _ = self.render(conversation, message("assistant", self.MARK)).partition(self.MARK)
        whole_without_text = self.render(conversation, answer | {"content": ""})
        _, _, calls_after_text = self.render(conversation, answer | {"content": self.MARK}).partition(self.MARK)

        forms = [calls_after_text]
        if whole_without_text.startswith(before_answer):
            calls_alone = whole_without_text.removeprefix(before_answer)
            forms = [calls_after_text, calls_alone] if answer["content"] else [calls_alone, calls_after_text]
        name = str(answer["tool_calls"][0]["function"].get("name"))
        for form in forms:
            if name in form:
                return form
        raise Unusable("the chat template renders a tool call unlike its prompt")

    @staticmethod
    def loses_thought(content: str, reasoning_content: str | None, rendered: str) -> bool:
        """Whether the template has dropped or garbled the answer's thought in `rendered`.

        The thought is the answer's `reasoning_content`. Without that field, it is in <think> tags in `content`.
        """
        if reasoning_content:
            return reasoning_content.strip() not in rendered
        thought, closed, _ = content.partition("</think>")
        if not closed:  # Qwen3's template takes an unclosed thought for text, and adds an empty thought in front
            return content.lstrip().startswith("<think>")
        rendered_thought, _, _ = rendered.rpartition("</think>")
        return thought.replace("<think>", "").strip() not in rendered_thought

    def answer_ids(self, prompt_texts: list[str], answer_texts: list[str]) -> list[list[int]]:
        """Tokenizes each answer as it would be after its prompt. Only the prompt's end is needed for that.

        Each answer is tokenized behind a lead, whose tokens are then cut off. The first lead is the prompt's end. If a
        token spans both lead and answer, a line break is tried as the lead, since the prompt's tokens must stay as at
        inference. An empty lead is the last resort, since some tokenizers add a space at the start of a text.
        """
        results: dict[int, list[int]] = {}
        prompt_ends = [text[-BORDER_CHARACTERS:] for text in prompt_texts]
        for leads in (prompt_ends, ["\n"] * len(answer_texts), [""] * len(answer_texts)):
            todo = [index for index in range(len(answer_texts)) if index not in results]
            distinct_leads = list({leads[index] for index in todo})
            ids_by_lead = dict(zip(distinct_leads, self.encode(distinct_leads), strict=True))
            joined = self.encode([leads[index] + answer_texts[index] for index in todo])
            for index, ids in zip(todo, joined, strict=True):
                lead_ids = ids_by_lead[leads[index]]
                if ids[: len(lead_ids)] == lead_ids:
                    results[index] = ids[len(lead_ids) :]
        return [results[index] for index in range(len(answer_texts))]

    def with_bos(self, ids: list[int], prompt: list[Message]) -> list[int]:
        """Puts the tokenizer's BOS before a plain prompt's ids, if they lack it. A template writes the BOS itself."""
        if self.is_plain(prompt) and ids[:1] != self.bos:
            return self.bos + ids
        return ids


def without_gap(content: str) -> str:
    """Removes the single space that follows "Assistant:", but not an indentation."""
    return ONE_LEADING_SPACE.sub("", content)


def without_thoughts(prompt: str, response: str) -> str:
    """Returns the response after its thinking block, or "" if the block never ends. The prompt may open the block."""
    *thoughts, answer = THOUGHT_END.split(response)
    if thoughts:
        return answer.lstrip("\n")
    is_still_thinking = prompt.rstrip().endswith("<think>") or response.lstrip().startswith(THOUGHT_STARTS)
    return "" if is_still_thinking else response
