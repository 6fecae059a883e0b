"""The conversations of a data source, and the account of what was dropped or cut.

A layout names the columns that hold a record's prompt, answers and judgement. A judgement is a winner, scores, or a
thumb (a good-or-bad label). The layouts are PAIR (chosen, rejected), JUDGED (response_a, response_b), RANKED (a list of
answers), ROWS (one answer per record) and ALONE (only a prompt, a conversation or a text).

The kind of data is what a script takes: DEMONSTRATIONS for SFT, LABELLED for KTO, SCORED for a reward model, and TASKS
for RL whose rewards read a record's other columns. `Unusable` inside `notes.dropping` drops that record.
"""

import itertools
import re
import time
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from src.data.chat import Chat
from src.data.judgements import TIE, UNSCORED, Judge, Ranking, RecordEntry, as_answer_list, as_thumb
from src.data.layouts import (
    ALONE,
    CONTEXT_COLUMNS,
    JUDGED,
    LIST_COLUMNS,
    OPTIONS_COLUMN,
    PAIR,
    RANKED,
    ROWS,
    SCORE_COLUMNS,
    SIDE,
    Columns,
    DataKind,
    Layout,
    column_name,
    find_layout,
)
from src.data.messages import (
    LITERAL,
    Conversation,
    Message,
    Unusable,
    as_messages,
    as_objects,
    is_missing,
    unpack_messages,
    unread_keys,
    without_table_padding,
)
from src.data.notes import Notes
from src.data.parsers import BAD, Cells, Parser, has_thumb, with_arena_turns, without_tag_as_prompt
from src.data.records import Record, read_records, source_files
from src.data.renaming import Renaming
from src.data.selection import Selection
from src.data.surroundings import complete_prompt, instruction_of, margin_of, prompt_and_tools, template_options_of
from src.errors import UserError, first_line, say, shows_bars
from src.options import DataOptions
from src.sequences import T

JOINED = "joined to an earlier record with the same prompt"
REPEATED = "a repeated prompt"
PROGRESS_SECONDS = 10  # between lines in a log
BAR_DELAY_SECONDS = 2  # small data gets no bar
HEAD_RECORDS = 100  # the first records, which are checked together before any is parsed
LIST_HOLDERS = frozenset({*LIST_COLUMNS, *SCORE_COLUMNS, "output"})
# If more than this share of the records lack a prompt, the prompt's column was not found.
PROMPTLESS_SHARE = 1 / 5
# The data counts as misread if the faulty records exceed both this share and this number.
FAULTY_SHARE = 1 / 2
FAULTY_RECORDS = 10
# How many characters a message shows.
SHOWN_COLUMNS = 300
SHOWN_KEY = 40


def with_progress(records: Iterator[T]) -> Iterator[T]:
    """Yields the records, with a progress bar in a terminal, or now and then a line in a log."""
    if shows_bars():
        yield from tqdm(records, "tokenizing", unit=" records", delay=BAR_DELAY_SECONDS, leave=False)
        return
    shown_at = time.monotonic()
    for count, record in enumerate(records):
        if time.monotonic() - shown_at > PROGRESS_SECONDS:
            print(f"tokenizing: {count:,} records so far", flush=True)
            shown_at = time.monotonic()
        yield record


class Reader:
    """Iterates over the conversations of --data or of --eval-data, and notes what it drops."""

    def __init__(self, options: DataOptions, flag: str, chat: Chat, data_kind: DataKind) -> None:
        """`flag` is --data or --eval-data."""
        self.options = options
        self.chat = chat
        self.data_kind = data_kind
        self.parser = Parser(chat, data_kind, options.all_pairs)
        self.renaming = Renaming(options.columns, data_kind)  # applies --columns
        header_score = self.renaming.header_score
        if flag == "--data":
            self.sources = options.data
            self.selection = Selection(
                "--split", options.split, default_split="train", config=options.data_config, header_score=header_score
            )
        else:
            self.sources = options.eval_data
            self.selection = Selection(
                "--eval-split",
                options.eval_split,
                default_split="test",
                config=options.data_config,
                header_score=header_score,
            )
        is_main_source = flag == "--data" or not options.data  # --eval-only may have --eval-data alone
        self.limit = options.max_samples if is_main_source else None  # of each source's records
        self.source_ends: list[int] = []  # the number of each source's last record
        self.name = f"{flag} {' '.join(self.sources)}"
        self.total = 0  # records so far
        self.notes = Notes()
        self.announced_layouts: set[Layout] = set()
        self.has_prompt_column = False

    def files(self) -> list[Path]:
        """Lists every file that the records may depend on."""
        files = []
        try:
            for source in self.sources:
                files += source_files(source, self.selection)
        except (UserError, OSError, ValueError) as error:
            raise UserError(f"{self.name}: {first_line(error)}") from error
        return files

    def records(self) -> Iterator[Any]:
        """Yields the raw records of each source in turn, and notes in `source_ends` where each source ends."""
        count = 0
        for source in self.sources:
            try:
                for record in itertools.islice(read_records(source, self.selection), self.limit):
                    count += 1
                    yield record
                self.source_ends.append(count)
            except (UserError, OSError, ValueError, EOFError, zlib.error) as error:
                place = f"{source}: " if len(self.sources) > 1 else ""
                raise UserError(place + first_line(error)) from error

    def layout_of(self, record: Record) -> Layout | None:
        """Returns a record's layout, or None. A layout is announced to the user the first time that it is found.

        The filled columns are tried first, since several layouts may share a table.
        """
        list_columns = frozenset(name for name in record.keys() & LIST_HOLDERS if self.holds_answers(record, name))
        filled = frozenset(name for name, cell in record.items() if cell != "" and not is_missing(cell))

        def layout_by(names: frozenset[str]) -> Layout | None:
            return find_layout(Columns(names, list_columns, self.renaming.named), self.data_kind)

        layout = layout_by(filled)
        if not (layout and layout.prompt):  # an empty prompt or answer may have hidden the record's real layout
            layout = layout_by(frozenset(record))
        if layout is None:
            return None
        # Sometimes `chosen` holds no answer, but the winner's side, such as "a". The layout is then sought
        # again with `rejected` hidden, so that `chosen` can be read as the judgement of two other columns.
        if layout.answers == ("chosen", "rejected") and re.fullmatch(SIDE, str(record["chosen"]).lower()):
            judged = layout_by(filled - {"rejected"})
            if judged and judged.name == JUDGED:
                layout = judged
        if layout not in self.announced_layouts:
            self.announce_layout(layout, record)
        return layout

    def announce_layout(self, layout: Layout, record: Record) -> None:
        """Tells the user which columns are read in this layout, and which are not."""
        self.announced_layouts.add(layout)
        is_for_reward = self.data_kind == DataKind.TASKS
        readable = {*layout.columns, *CONTEXT_COLUMNS, OPTIONS_COLUMN}
        if self.reads_margin(layout):
            readable.add("margin")
        read = record.keys() & readable
        unread = record.keys() - readable

        text = f"Reading {self.content_of(layout)} from {column_list(read)}."
        if unread:
            fate = "Rewards get" if is_for_reward else "Not reading"
            text += f" {fate} {column_list(unread)}."
        say(text)
        unused = self.renaming.named - read  # `named` are the columns that --columns sets
        if unused and not is_for_reward:
            say(f"--columns has no effect on {', '.join(sorted(unused))} in this layout.")

    def content_of(self, layout: Layout) -> str:
        """Returns the words by which the user is told what this layout holds."""
        if self.data_kind.is_prompts:
            return "prompts"
        if layout.name == ALONE:
            return "plain texts" if layout.prompt == "text" else "conversations"
        if layout.name == ROWS:
            return "answers with their ratings" if layout.judgement else "prompts with their answers"
        return {PAIR: "pairs of answers", JUDGED: "judged answers", RANKED: "lists of answers"}[layout.name]

    def reads_margin(self, layout: Layout) -> bool:
        """Whether a `margin` column applies: how far a reward model should score the chosen answer above the other."""
        return self.data_kind == DataKind.SCORED and layout.name in (PAIR, JUDGED)

    def holds_answers(self, record: Record, name: str) -> bool:
        """Whether the column holds a list of answers or scores.

        In SFT data without a score column, an `output` that is text is one answer, even if it reads like "[1, 2]".
        """
        is_text_output = name == "output" and isinstance(record[name], str)
        if is_text_output and self.data_kind == DataKind.DEMONSTRATIONS and record.keys().isdisjoint(SCORE_COLUMNS):
            return False
        return bool(as_answer_list(record[name]))

    def check_head(self, head: list[Any]) -> None:
        """Checks that the first records have a known layout and contain every column that --columns names."""
        if not head:
            raise UserError("expected records with named columns, such as prompt, chosen and rejected.")
        records = [self.renaming.normalize(number, record) for number, record in enumerate(head, 1)]
        columns = dict.fromkeys(map(column_name, itertools.chain(*head)))
        found = f"Columns found: {', '.join(columns)[:SHOWN_COLUMNS]}."
        absent = self.renaming.absent_from(head)
        if absent:
            raise UserError(f"--columns names {', '.join(sorted(absent))}, which the data lacks. {found}")
        layouts = set(filter(None, map(self.layout_of, records)))
        if not layouts:
            raise UserError(f"unknown layout. {found} Name yours with --columns {columns_example(self.data_kind)}.")
        self.has_prompt_column = any(layout.prompt for layout in layouts)
        if len(layouts) == 1:
            check_prompt_is_the_question(layouts.pop(), records)

    def __iter__(self) -> Iterator[Conversation]:
        say(self.name)
        try:
            yield from self.conversations()
            promptless = self.notes.drops().get("no prompt", 0)
            if not self.has_prompt_column and promptless > PROMPTLESS_SHARE * self.total:
                raise UserError(
                    "no prompt found. Name its column with --columns prompt=NAME or, if the answers are plain texts "
                    "that begin with it, pass --raw."
                )
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from error

    def conversations(self) -> Iterator[Conversation]:
        """Yields the usable records. Judged records come last, since a label's meaning depends on the other labels."""
        records = self.records()
        head = list(itertools.islice(records, HEAD_RECORDS))
        self.check_head(head)
        judged = []
        for number, original in enumerate(with_progress(itertools.chain(head, records)), 1):
            self.total = number
            with self.notes.dropping(number):
                record = self.renaming.normalize(number, original)
                layout = self.layout_of(record)
                if layout is None:
                    raise Unusable("columns of no known layout")
                entry = RecordEntry(number, record, layout)
                if layout.judgement or layout.name == RANKED:
                    judged.append(entry)
                    continue
                ranking = Ranking.in_order([record[name] for name in layout.answers])  # a pair's chosen is first
                conversation = self.conversation(entry, ranking)
                yield conversation._replace(record=self.renaming.for_rewards(original))
        yield from self.judged_conversations(judged)

    def judged_conversations(self, entries: list[RecordEntry]) -> Iterator[Conversation]:
        """Yields the conversations of the records that have a winner, scores, a thumb or a list of answers."""
        judge = Judge(entries, self.options.labels)
        for group in with_progress(self.grouped_by_prompt(entries)):
            first = group[0]
            with self.notes.dropping(first.number):
                ranking = self.ranking_of_rows(group, judge) if first.layout.name == ROWS else judge.ranking(first)
                yield self.conversation(first, ranking)
        if self.options.labels and not judge.has_used_meaning:
            say(f"--labels has no effect on {self.name}.")

    def grouped_by_prompt(self, entries: list[RecordEntry]) -> Iterator[list[RecordEntry]]:
        """Groups the rows that give one scored answer each to the same prompt. Any other record stands alone."""
        takes_thumbs = self.data_kind in (DataKind.LABELLED, DataKind.DEMONSTRATIONS)
        groups: dict[int | str, list[RecordEntry]] = defaultdict(list)  # by the record's number, or by the prompt
        for entry in entries:
            number, record, layout = entry
            with self.notes.dropping(number):
                prompt = layout.prompt_in(record)
                if not layout.answers:  # the answer is the conversation's last turn
                    prompt = as_messages(unpack_messages(prompt))[:-1]
                # A thumb needs no other answer, but a score must be compared with the prompt's other scores.
                stands_alone = layout.name != ROWS or (takes_thumbs and has_thumb(layout))
                if stands_alone:
                    groups[number].append(entry)
                else:
                    context = [record.get(name) for name in CONTEXT_COLUMNS]
                    groups[str([prompt, *context])].append(entry)
        return iter(groups.values())

    def ranking_of_rows(self, rows: list[RecordEntry], judge: Judge) -> Ranking:
        """Ranks the answers of rows that have the same prompt and one answer each."""
        for joined in rows[1:]:
            self.notes.add(JOINED, joined.number)
        number, _, layout = rows[0]
        if layout.answers:
            answers = [row.record.get(layout.answers[0]) for row in rows]
        else:  # the prompt's column holds the whole conversation, whose last turn is the answer
            answers = [layout.prompt_in(row.record) for row in rows]
        column = layout.judgement[0]
        scores = [row.record.get(column) for row in rows]
        is_thumbs_down = as_thumb(scores[0]) == 0
        if self.data_kind == DataKind.DEMONSTRATIONS and len(rows) == 1 and not is_thumbs_down:
            # A lone demonstration is good unless its label says otherwise, so it gets the rank of a thumbs-up.
            return Ranking(answers, ranks=[1], why="")
        return judge.by_scores(column, scores, number, answers)

    def conversation(self, entry: RecordEntry, ranking: Ranking) -> Conversation:
        """Parses a record whose answers are ranked, and adds its context, history, system message and tools."""
        number, record, layout = entry
        prompt, tools = prompt_and_tools(record, layout)
        cells = Cells(record, layout, prompt, ranking)
        # If a pair's answers already contain the question, a column such as `context` is only a tag, not the prompt.
        # The next line then removes the prompt column from `cells.layout`, but not from `layout`.
        cells = without_tag_as_prompt(cells)
        cells = with_arena_turns(cells)  # Chatbot Arena has a list of questions, and a list of replies for each side
        parse = self.parser.for_layout(cells.layout)
        parsed = parse(cells)
        if parse == self.parser.plain_text:
            return Conversation(number=number, prompt=[], answers=parsed.answers, tools=None, record=record)
        if parse == self.parser.best_answer and ranking.why == UNSCORED:  # only their order ranks the answers
            self.notes.add("of a list of answers, the first is taken", number)
        if not cells.layout.prompt:
            self.check_shared_beginning(parsed.prompt, cells)

        system = self.options.system_prompt
        tools = self.options.tool_schemas or tools  # --tools or --environment replaces the record's tools
        # The record's `context` is added to the last question. If SFT trains on earlier answers too, the context is
        # added to the first question, so that every trained answer follows the context.
        trains_earlier_turns = parsed.earlier > 0
        conversation = Conversation(
            number=number,
            prompt=complete_prompt(
                parsed.prompt, record, cells.layout, self.chat, system, at_start=trains_earlier_turns
            ),
            answers=parsed.answers,
            tools=as_objects(tools, "tools") or None,
            record=record,
            ranks=parsed.ranks,
            why=ranking.why,
            earlier=parsed.earlier,
            template_options=template_options_of(record),
            prefill=parsed.prefill,
            margin=margin_of(record) if self.reads_margin(layout) else 0.0,
            instruction=instruction_of(record, cells.layout),
        )
        self.note_unread(conversation, layout)
        return without_table_padding(conversation)

    def check_shared_beginning(self, prompt: list[Message], cells: Cells) -> None:
        """Refuses a prompt that is only the answers' common prefix, if another column may hold the real prompt.

        Answers often begin alike, so their prefix is no proof of a prompt.
        """
        # The parser gives the role LITERAL to a prefix that it has cut from the answers.
        is_common_prefix = bool(prompt) and prompt[-1]["role"] == LITERAL
        if not is_common_prefix or not self.chat.templated:  # without a template, any prefix is a valid prompt
            return
        if self.chat.is_rendered(prompt[-1]["content"]):  # the template's tokens show that the prefix is a real prompt
            return
        others = (cell for name, cell in cells.record.items() if name not in cells.layout.answers)
        has_other_text = any(cell for cell in others if isinstance(cell, str | list | dict))
        if has_other_text or self.has_prompt_column:
            raise Unusable("no prompt")

    def note_unread(self, conversation: Conversation, layout: Layout) -> None:
        """Notes each message key that is not read, and each template option that the chat template lacks."""
        cells = (conversation.record.get(column) for column in (*layout.columns, "history"))
        for key in sorted(set().union(*map(unread_keys, cells))):
            self.notes.add(f"a message's `{key[:SHOWN_KEY]}` is not read", conversation.number)
        for name in conversation.template_options or {}:
            if not self.chat.has_option(str(name)):
                self.notes.add(f"the chat template has no option `{str(name)[:SHOWN_KEY]}`", conversation.number)

    def report(self, kept: int) -> None:
        """Prints how many records were kept, and the notes. Refuses data of which all or most is unusable."""
        say(f"kept {kept} of {self.total} records")
        self.notes.show()
        if not kept:
            notes = "; ".join(self.notes.records)
            raise UserError(f"{self.name}: no usable record ({notes}). Check the data and --columns.")
        # Ties, repeated prompts and answers that are labelled bad are dropped from sound data too.
        faults = {reason: count for reason, count in self.notes.drops().items() if reason not in (TIE, REPEATED, BAD)}
        if sum(faults.values()) > max(FAULTY_SHARE * self.total, FAULTY_RECORDS) and not self.options.export_data:
            commonest = max(faults, key=faults.__getitem__)
            raise UserError(
                f"{self.name}: most records are unusable (dropped, {commonest}). Check the "
                "data and --columns. To train on the rest, write it to a file with --export-data."
            )


def column_list(names: Collection[str]) -> str:
    noun = "column" if len(names) == 1 else "columns"
    return f"the {noun} " + ", ".join(f"`{name}`" for name in sorted(names))


def columns_example(data_kind: DataKind) -> str:
    if data_kind.is_prompts:
        return "prompt=NAME"
    if data_kind == DataKind.DEMONSTRATIONS:
        return "prompt=NAME,completion=NAME"
    return "prompt=NAME,chosen=NAME,rejected=NAME"


def check_prompt_is_the_question(layout: Layout, records: list[Record]) -> None:
    """Refuses a constant prompt if a column such as `question` varies. Such a prompt is only an instruction."""

    def varies(name: str) -> bool:
        return len({str(record.get(name)) for record in records}) > 1

    if not layout.prompt or varies(layout.prompt):
        return
    for name in ("question", "query", "problem"):
        if varies(name):
            raise UserError(
                f"`{layout.prompt}` is the same in the first {len(records)} records, and `{name}` is not. Add that to "
                f"the prompt with --columns input={name}, or leave it out with --columns {name}=."
            )
