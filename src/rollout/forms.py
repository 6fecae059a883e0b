"""The forms in which people write reward functions, told apart by the names of their parameters."""

import copy
import enum
import inspect
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from src.data.chat import Chat
from src.data.layouts import PROMPT_COLUMNS, column_name
from src.data.messages import Conversation, Message, message, unpack_messages
from src.data.records import Record
from src.data.renaming import cell_at
from src.errors import UserError
from src.rollout.tools import Instance
from src.sequences import Tokens

Arguments = dict[str, Any]
SHOWN_PROMPT_END = 1000  # characters, in a message


class Sample(NamedTuple):
    """A response, in the form that reward functions get."""

    conversation: Conversation
    prompt_ids: Tokens
    ids: Tokens
    text: str
    answer: str  # the prefill (the data's own start of the response) plus `text`, without thoughts
    # With tools or an environment: all messages after the prompt. `text` and `answer` are then the last turn's.
    turns: Sequence[Message] = ()
    instance: Instance | None = None  # the object of the --environment class that ran this episode

    @property
    def messages(self) -> list[Message]:
        """All that came after the prompt."""
        return list(self.turns) or [message("assistant", self.text)]

    @property
    def before_answer(self) -> Conversation:
        """The conversation up to the last turn, which is left out."""
        return self.conversation._replace(prompt=[*self.conversation.prompt, *self.turns[:-1]])

    def __str__(self) -> str:
        prompt = Chat.plain(self.conversation.prompt)
        return f"record {self.conversation.number}.\nPrompt: {prompt[-SHOWN_PROMPT_END:]!r}\nResponse: {self.text!r}"


class RewardLog:
    """What functions give to TRL's `log_metric` and `log_extra` while they score one batch."""

    def __init__(self, samples: int) -> None:
        self.metrics: dict[str, list[float]] = defaultdict(list)
        self.extras: list[dict[str, Any]] = [{} for _ in range(samples)]

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        if len(values) != len(self.extras):
            raise ValueError(f"log_extra needs a value for each of {len(self.extras)} responses, not {len(values)}")
        # The trip through JSON leaves only plain values. `parse_constant` turns NaN and the infinities into None.
        as_json = json.loads(json.dumps(list(values), default=plain_value), parse_constant=lambda _: None)
        for extras, value in zip(self.extras, as_json, strict=True):
            extras[str(column)] = value


def plain_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


class Form(enum.Enum):
    OURS = "NAME(prompts, responses, records)"
    TRL = "TRL's NAME(completions, **kwargs)"
    OPENRLHF = "OpenRLHF's NAME(queries, prompts, labels)"
    VERL = "verl's NAME(data_source, solution_str, ground_truth, extra_info)"
    VERL_BATCH = "verl's NAME(data_sources, solution_strs, ground_truths, extra_infos)"


TRL_KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
FINAL_ANSWERS = "final_answers"  # our addition to TRL's keywords, given to a function with a parameter of this name
VERL_RESPONSE_NAMES = ("solution_str", "predict_str", "model_output")
# OpenRLHF's and verl's forms get the right answer from the first of these columns that a record has.
TRUTH_COLUMNS = ("ground_truth", "reward_model.ground_truth", "labels", "label", "answer", "solution")
PROMPT_NAMES = {"prompt", "prompts", "questions"}
RESPONSE_NAMES = {"response", "responses", "completion", "completions", "outputs", "predictions", "generations"}
TRUTH_NAMES = {"labels", "answer", "solution", "solutions", "references", "targets", "ground_truth", "ground_truths"}
# Our form passes its arguments by position. For each position, these parameter names show that a function expects
# something else there.
MISPLACED = {
    "prompts": RESPONSE_NAMES | TRUTH_NAMES | {"answers", "samples"},
    "responses": PROMPT_NAMES | TRUTH_NAMES,
    "records": PROMPT_NAMES | RESPONSE_NAMES | TRUTH_NAMES | {"answers"},
}
VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")
KEYWORDS = {
    Form.TRL: (*TRL_KEYWORDS, FINAL_ANSWERS),
    Form.OPENRLHF: ("queries", "prompts", "labels"),
    Form.VERL: VERL_NAMES,
    Form.VERL_BATCH: tuple(f"{name}s" for name in VERL_NAMES),
}


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.whole = inspect.signature(function)
        parameters = self.whole.parameters.values()
        kinds = {parameter.kind for parameter in parameters}
        self.names = list(self.whole.parameters)
        self.positional = [each.name for each in parameters if each.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
        self.takes_any_position = inspect.Parameter.VAR_POSITIONAL in kinds
        self.takes_any_name = inspect.Parameter.VAR_KEYWORD in kinds

    def form(self, columns: Collection[str]) -> Form:
        """Tells the function's form from the names of its parameters. `columns` are those of the data."""
        names = set(self.names)
        if "solution_strs" in names:
            return Form.VERL_BATCH
        if names.intersection(VERL_RESPONSE_NAMES):
            return Form.VERL
        if "queries" in names and names & {"prompts", "labels"}:
            return Form.OPENRLHF
        # A first parameter `completions` or `completion_ids` means TRL's form. With **kwargs, that parameter may be in
        # any position, unless the function also has our form's `records`.
        may_be_anywhere = self.takes_any_name and "records" not in names
        deciding_names = self.names if may_be_anywhere else self.names[:1]
        if {"completions", "completion_ids"}.intersection(deciding_names):
            return Form.TRL
        # Our form passes three arguments by position. TRL's form passes its keywords and the data's columns by name.
        first_three = self.positional[:3]
        are_all_trl_names = {*TRL_KEYWORDS, FINAL_ANSWERS, *columns}.issuperset(first_three)
        if self.takes_any_position or (len(first_three) == 3 and not are_all_trl_names):
            return Form.OURS
        return Form.TRL

    def taken(self, offered: Arguments) -> Arguments:
        """Keeps the keyword arguments that the function accepts."""
        return {name: value for name, value in offered.items() if self.takes_any_name or name in self.names}

    def check(self, label: str, columns: Collection[str]) -> None:
        """Refuses a function whose parameters would not get what their names say, or would get no response."""
        try:
            self.try_binding(self.form(columns), columns)
        except TypeError as error:
            forms = "".join(f"\n  {each.value}" for each in Form)
            raise UserError(
                f"{label}: its parameters ({', '.join(self.names)}) fit no form: {error}. To give a column the name of "
                f"a parameter, pass --columns NAME=COLUMN. The forms are:{forms}"
            ) from error

    def try_binding(self, form: Form, columns: Collection[str]) -> None:
        """Raises a TypeError that says why, if the function can't be called in this form."""
        if form == Form.OURS:
            self.whole.bind("prompts", "responses", "records")
            for name, misplaced in zip(self.positional, MISPLACED.values(), strict=False):
                if name in misplaced:
                    raise TypeError(f"it would get something else as {name!r}")
            return
        # TRL's form also passes the data's columns. verl's form passes the response under any of VERL_RESPONSE_NAMES.
        further = columns if form == Form.TRL else set(self.names).intersection(VERL_RESPONSE_NAMES)
        taken = self.taken(dict.fromkeys([*KEYWORDS[form], *further]))
        self.whole.bind(**taken)
        if form == Form.TRL and taken.keys().isdisjoint(("completions", "completion_ids", FINAL_ANSWERS)):
            raise TypeError("none of them takes the responses")


def truth_of(record: Record) -> Any:
    """Returns the record's ground truth, from the first of TRUTH_COLUMNS that has a value, or None."""
    for name in TRUTH_COLUMNS:
        cell = cell_at(record, name)
        if cell is not None:
            return cell
    return None


def has_message_prompts(record: Record) -> bool:
    """Whether the record's prompt column holds chat messages, as opposed to a string."""
    cells = {column_name(name): cell for name, cell in record.items() if cell is not None}
    for name in PROMPT_COLUMNS:
        if name in cells:
            return isinstance(unpack_messages(cells[name]), list)
    return False


def plain_prompt(conversation: Conversation) -> str:
    """Returns the prompt as text without a chat template, joined to the prefill (the given start of the response)."""
    return Chat.plain(conversation.prompt) + conversation.prefill


def trl_arguments(samples: Sequence[Sample], trainer_state: object, log: RewardLog, *, as_messages: bool) -> Arguments:
    """Builds the arguments that TRL's GRPOTrainer gives a reward: TRL's keywords, and a list for each data column."""
    conversations = [sample.conversation for sample in samples]
    records = [conversation.record for conversation in conversations]
    arguments: Arguments = {}
    for column in set().union(*records) - {"prompt"}:
        arguments[column] = [record.get(column) for record in records]
    if as_messages:
        arguments["prompts"] = [conversation.prompt_with_prefill() for conversation in conversations]
        arguments["completions"] = [copy.deepcopy(sample.messages) for sample in samples]
    else:
        arguments["prompts"] = list(map(plain_prompt, conversations))
        arguments["completions"] = [sample.text for sample in samples]
    if samples[0].instance:
        arguments["environments"] = [sample.instance.object for sample in samples if sample.instance]
    return arguments | {
        "completion_ids": [sample.ids.tolist() for sample in samples],
        "trainer_state": trainer_state,
        "log_extra": log.log_extra,
        "log_metric": log.log_metric,
    }


def openrlhf_arguments(samples: Sequence[Sample], chat: Chat) -> Arguments:
    """Builds OpenRLHF's arguments. A query is a rendered prompt plus its response. Special tokens are kept."""
    decode = chat.tokenizer.decode
    truths = [truth_of(sample.conversation.record) for sample in samples]
    return {
        "queries": [decode([*sample.prompt_ids, *sample.ids]) for sample in samples],
        "prompts": [decode(sample.prompt_ids) for sample in samples],
        "labels": ["" if truth is None else truth for truth in truths],
    }


def verl_arguments(sample: Sample) -> Arguments:
    record = sample.conversation.record
    return {
        "data_source": cell_at(record, "data_source"),
        "solution_str": sample.text,
        "ground_truth": truth_of(record),
        "extra_info": cell_at(record, "extra_info") or {},
    }
