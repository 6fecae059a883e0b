"""An episode of several turns, in messages. Tools answer the policy's calls, and an environment its other turns.

An `Instance` is an object of the user's --environment class. The toolbox holds instances and --tools functions.
"""

import asyncio
import contextlib
import copy
import enum
import inspect
from collections import Counter
from collections.abc import Collection
from concurrent.futures import Future

import numpy as np

from src.data.chat import Chat, without_thoughts
from src.data.encoding import Encoder
from src.data.items import Item
from src.data.layouts import DataKind
from src.data.messages import Conversation, Message, Unusable, message
from src.errors import UserError, say
from src.options import DataOptions
from src.rollout.background import Worker, in_background
from src.rollout.forms import Sample
from src.rollout.rewards import Watching, trial_sample
from src.rollout.tools import Instance, Toolbox
from src.rollout.trajectories import Trajectory
from src.rollout.turns import MalformedCall, TurnFormat, call_id
from src.sequences import Tokens

UNKNOWN_TOOL = "unknown"  # the name in the result of a call that can't be read


class Failure(enum.StrEnum):
    """The ways in which a tool call can fail. Each value is a metric's name."""

    ERROR = "tool_errors"
    MALFORMED = "malformed_calls"
    UNKNOWN = "unknown_tools"
    TIMEOUT = "tool_timeouts"


class Dialogues:
    """What a run's episodes share."""

    def __init__(self, toolbox: Toolbox, chat: Chat, data: DataOptions, stop_ids: Collection[int]) -> None:
        self.toolbox = toolbox
        self.format = TurnFormat(chat, stop_ids, has_tools=bool(toolbox.schemas))
        self.encoder = Encoder(data, chat, DataKind.TASKS)
        self.failed_tools: set[str] = set()
        self.watching: Watching = contextlib.nullcontext  # a run sets its watchdog for user code that hangs

    def begin(self, item: Item) -> "Dialogue":
        """Starts an episode on one of the data's prompts, and resets the environment, if any.

        As in TRL, what `reset` returns is added to the prompt's last message.
        """
        conversation, prompt = item.conversation, item.example.prompt
        assert conversation
        if self.format.chat.is_plain(conversation.prompt):
            raise UserError(f"record {conversation.number} is rendered text. Several turns need a prompt in messages.")
        instance = self.toolbox.lend()
        if not instance:
            return Dialogue(self, conversation, prompt, instance=None)

        record = copy.deepcopy({"prompt": conversation.prompt} | conversation.record)
        observation = checked_text(in_background(instance.call("reset", **record)).result(), "reset", instance)
        if observation:
            *earlier, last = conversation.prompt
            conversation = conversation._replace(prompt=[*earlier, last | {"content": last["content"] + observation}])
            try:
                prompt = self.encoder.prompt_ids(conversation)
            except Unusable as error:
                raise UserError(f"with what reset returns, record {conversation.number} has {error}.") from error
        return Dialogue(self, conversation, prompt, instance)

    def trial_sample(self, item: Item) -> Sample:
        """Prints how an episode begins, and returns a sample of that episode with a made-up response."""
        chat = self.format.chat
        dialogue = self.begin(item)
        tools = f"the tools {', '.join(self.toolbox.names)}" if self.toolbox.names else "no tools"
        say(f"An episode has {tools}, and begins:\n{chat.tokenizer.decode(dialogue.prompt)}")
        sample = trial_sample(item, chat)._replace(conversation=dialogue.conversation, prompt_ids=dialogue.prompt)
        # With `turns` set, a TRL reward gets messages in place of strings, as in real episodes.
        return sample._replace(turns=sample.messages, instance=dialogue.instance)

    def note_error(self, name: str, error: BaseException) -> None:
        """Shows each tool's first error, since a tool that always fails would otherwise go unseen."""
        if name in self.failed_tools:
            return
        self.failed_tools.add(name)
        definition = self.toolbox.functions.get(name) or self.toolbox.environment
        assert definition
        say(
            f"The tool {name} failed with {definition.code.describe(error)}\n"
            "The model sees such errors as results. That is as it should be if it gave wrong arguments."
        )


def checked_text(given: object, method: str, instance: Instance) -> str | None:
    """Returns what an environment's method gave, and refuses anything but text or None."""
    if not isinstance(given, str | None):
        raise UserError(
            f"{method} of {instance.definition.label} must return text or None, not {type(given).__name__}."
        )
    return given


class Dialogue:
    """The policy's counterpart in one episode. Reads the policy's turns, and gives tool results or a user's turn."""

    def __init__(
        self, shared: Dialogues, conversation: Conversation, prompt: Tokens, instance: Instance | None
    ) -> None:
        self.shared = shared
        self.toolbox = shared.toolbox
        self.conversation = conversation
        self.prompt = prompt
        self.instance = instance
        self.messages: list[Message] = []  # after the prompt
        self.read_tokens = 0  # how many of the trajectory's tokens `messages` covers
        # The text just before the latest turn, which may open a thinking block. Empty if the turn was parsed with a
        # response template, since parsing already splits off the thoughts.
        self.text_before_turn = ""
        self.counts: Counter[str] = Counter()

    def respond(self, trajectory: Trajectory) -> Future[Tokens | None]:
        return in_background(self.next_tokens(trajectory))

    def watching(self) -> contextlib.AbstractContextManager[object]:
        return self.shared.watching("A tool or the --environment")

    async def next_tokens(self, trajectory: Trajectory) -> Tokens | None:
        """Returns the tokens of the replies to the policy's latest turn, or None if the episode ends."""
        replies = await self.replies_to(trajectory)
        if not replies or self.is_last_turn:
            return None
        self.messages += replies
        try:
            return self.shared.format.between(self.conversation, replies)
        except Unusable as error:
            raise UserError(f"in an episode of record {self.conversation.number}, {error}.") from error

    @property
    def is_last_turn(self) -> bool:
        return self.counts["turns"] >= self.toolbox.options.max_turns

    def read_turn(self, trajectory: Trajectory) -> MalformedCall | None:
        """Adds the policy's latest turn to the messages.

        A turn with a malformed call is added as plain text, and its MalformedCall is returned. Otherwise returns None.
        """
        self.read_tokens = len(trajectory.ids)
        self.counts["turns"] += 1
        turn = trajectory.last_turn
        context = np.concatenate([trajectory.prompt, trajectory.ids[: -len(turn)]])
        fault = None
        try:
            self.messages.append(self.shared.format.parse(context, turn, self.conversation.tools))
        except MalformedCall as error:
            self.messages.append(self.shared.format.as_text(context, turn))
            fault = error
        is_plain_text = fault or not self.shared.format.response_template
        self.text_before_turn = self.shared.format.chat.last_text(context) if is_plain_text else ""
        return fault

    async def replies_to(self, trajectory: Trajectory) -> list[Message]:
        """Reads the policy's latest turn, and returns the tools' results or the environment's response, if any."""
        fault = self.read_turn(trajectory)
        calls = self.messages[-1].get("tool_calls", [])
        if fault:
            self.counts["tool_calls"] += 1
            result = self.failure(Failure.MALFORMED, f"The tool call can't be read: {fault}")
            return [tool_result(UNKNOWN_TOOL, call_id(place=1), result)]
        if calls:
            return [] if self.is_last_turn else await self.run_calls(calls)
        if self.instance and self.instance.has("respond"):  # also in the last turn, which may be the winning move
            given = await self.instance.call("respond", self.messages[-1]["content"])
            text = checked_text(given, "respond", self.instance)
            return [] if text is None else [message("user", text)]
        return []

    async def run_calls(self, calls: list[Message]) -> list[Message]:
        """Runs a turn's calls concurrently. With an environment, which has a state, the calls run in order."""
        self.counts["tool_calls"] += len(calls)
        if self.instance:
            results = [await self.result_of(call["function"]) for call in calls]
        else:
            results = await asyncio.gather(*(self.result_of(call["function"]) for call in calls))
        return [
            tool_result(call["function"]["name"], call["id"], result)
            for call, result in zip(calls, results, strict=True)
        ]

    async def result_of(self, function: Message) -> str:
        """Runs one tool call, and returns its result as text. An unknown tool, error or timeout gives an error text."""
        name = function["name"]
        if name not in self.toolbox.names:
            return self.failure(Failure.UNKNOWN, f"Tool {name} not found.")
        owner = None if name in self.toolbox.functions else self.instance  # a tool is a function, or a method
        worker = owner.worker if owner else Worker()  # a thread
        tool = owner.tools()[name] if owner else self.toolbox.functions[name].callable
        seconds = self.toolbox.options.tool_timeout
        limit = asyncio.timeout(seconds)
        try:
            async with limit:
                return str(await worker.call(tool, **copy.deepcopy(function["arguments"])))
        except (Exception, SystemExit) as error:
            if not limit.expired():
                self.shared.note_error(name, error)
                return self.failure(Failure.ERROR, str(error))
        # The call has timed out. An async tool has been cancelled, but a plain tool still blocks its thread, which
        # can't be stopped. So the instance gets a new thread for its later calls.
        if owner and not inspect.iscoroutinefunction(tool):
            owner.leave_hung_call()
        return self.failure(Failure.TIMEOUT, f"Tool {name} gave no result in {seconds:g} seconds.")

    def failure(self, kind: Failure, text: str) -> str:
        """Counts a failed call, and returns the result that the model sees."""
        self.counts[kind] += 1
        return str({"error": text})  # as in TRL

    def close(self, trajectory: Trajectory) -> None:
        """Makes `messages` match the finished trajectory, which ends in a turn of the policy."""
        has_unread_turn = self.read_tokens < len(trajectory.ids)  # a turn that was cut off has not been read
        if has_unread_turn:
            self.read_turn(trajectory)
        while self.messages[-1]["role"] != "assistant":  # replies that did not fit the token limit are dropped
            self.messages.pop()

    def metrics(self) -> dict[str, float]:
        names = ["turns", "tool_calls", *map(str, Failure)] if self.toolbox.schemas else ["turns"]
        return {name: self.counts[name] for name in names}

    def sample(self, trajectory: Trajectory) -> Sample:
        """Returns the finished episode in the form that rewards take."""
        self.close(trajectory)
        text = self.messages[-1]["content"]
        answer = without_thoughts(self.text_before_turn, text)
        return Sample(self.conversation, self.prompt, trajectory.ids, text, answer, self.messages, self.instance)


def tool_result(name: str, call: str, content: str) -> Message:
    return {"role": "tool", "name": name, "tool_call_id": call, "content": content}
