"""The conversations of a data source, and the account of what was dropped or cut."""

import contextlib
import itertools
import re
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from src.data.chat import Chat
from src.data.conversations import (
    complete_prompt,
    instruction_of,
    margin_of,
    prompt_cell,
    template_options_of,
)
from src.data.judgements import TIE, UNSCORED, Judge, Ranking, as_answer_list, as_thumb
from src.data.layouts import (
    CONTEXT_COLUMNS,
    JUDGED,
    LIST_COLUMNS,
    OPTIONS_COLUMN,
    PAIR,
    PROMPT_COLUMNS,
    RANKED,
    ROWS,
    SCORE_COLUMNS,
    SIDE,
    DataKind,
    Layout,
    column_name,
    find_layout,
    is_known_column,
)
from src.data.messages import (
    LITERAL,
    Conversation,
    Message,
    Unusable,
    as_messages,
    as_objects,
    unpack,
    unpack_messages,
    unread_keys,
    without_table_padding,
)
from src.data.notes import Notes
from src.data.parsers import BAD, Cells, Parser, has_thumb, with_arena_turns, without_tag_as_prompt
from src.data.records import MAX_RECORD_CHARACTERS, TOO_LARGE, Record, Selection, read_records, source_files
from src.errors import UserError, first_line, say, shows_bars
from src.options import DataOptions

JOINED = "joined to an earlier record with the same prompt"
REPEATED = "a repeated prompt"
PROGRESS_SECONDS = 10


def read_renames(columns: str | None, data_kind: DataKind) -> dict[str, str]:
    """From our name, or one that a reward asks for, to the file's. An empty one leaves the column out."""
    if not columns:
        return {}
    renames = {}
    for item in columns.split(","):
        ours, is_named, theirs = map(column_name, item.partition("="))
        if not (is_named and (is_known_column(ours) or (data_kind == DataKind.TASKS and ours.isidentifier()))):
            raise UserError(f"--columns: can't read {item!r}. Write it as prompt=text,chosen=a,rejected=b.")
        renames[ours] = theirs
    return renames


def cell_at(value: Any, path: str) -> Any:
    """By a column's name, or by names and list indices with dots between them. None where there is none."""
    if isinstance(value, str):
        with contextlib.suppress(Unusable):
            value = unpack(value)
    if isinstance(value, list):
        value = {str(index): part for index, part in enumerate(value)}
    if not isinstance(value, dict):
        return None
    cells = {column_name(str(name)): cell for name, cell in value.items()}
    outer, is_nested, inner = path.partition(".")
    if path in cells or not is_nested:
        return cells.get(path)
    return cell_at(cells.get(outer), inner)


def with_progress(records: Iterator[Any]) -> Iterator[Any]:
    """A bar in a terminal, and now and then a line in a log."""
    if shows_bars():
        yield from tqdm(records, "tokenizing", unit=" records", delay=2, leave=False)
        return
    shown_at = time.monotonic()
    for count, record in enumerate(records):
        if time.monotonic() - shown_at > PROGRESS_SECONDS:
            print(f"tokenizing: {count:,} records so far", flush=True)
            shown_at = time.monotonic()
        yield record


class Reader:
    def __init__(self, options: DataOptions, flag: str, chat: Chat, data_kind: DataKind) -> None:
        self.options, self.chat, self.data_kind = options, chat, data_kind
        self.parser = Parser(chat, data_kind, options.all_pairs)
        self.renames = read_renames(options.columns, data_kind)
        split = (
            ("--split", options.split, "train") if flag == "--data" else ("--eval-split", options.eval_split, "test")
        )
        self.selection = Selection(*split, options.data_config, self.header_score)
        self.sources = options.data if flag == "--data" else options.eval_data
        self.name = f"{flag} {' '.join(self.sources)}"
        self.total = 0
        self.notes = Notes()
        self.layouts: set[Layout] = set()
        self.has_prompt_column = False

    def header_score(self, cells: list[str]) -> int:
        return sum(
            is_known_column(name) or name in self.renames.values() for name in set(map(column_name, cells)) - {""}
        )

    def files(self) -> list[Path]:
        try:
            return [path for source in self.sources for path in source_files(source, self.selection)]
        except (UserError, OSError, ValueError) as error:
            raise UserError(f"{self.name}: {first_line(error)}") from error

    def records(self) -> Iterator[Any]:
        for source in self.sources:
            try:
                yield from read_records(source, self.selection)
            except (UserError, OSError, ValueError, EOFError, zlib.error) as error:
                place = f"{source}: " if len(self.sources) > 1 else ""
                raise UserError(place + first_line(error)) from error

    def normalize(self, number: int, record: Any) -> Record:
        if not isinstance(record, dict):
            raise UserError(f"expected records with named columns, such as prompt, but record {number} has none.")
        if sum(len(str(value)) for value in record.values()) > MAX_RECORD_CHARACTERS:
            raise UserError(f"record {number} is {TOO_LARGE}")
        columns = {column_name(name): value for name, value in record.items() if name.strip()}
        if len(columns) < sum(bool(name.strip()) for name in record):
            raise UserError(f"record {number} has column names that differ only in case or spaces. Rename one.")
        if not self.renames:
            return columns
        replaced_names = {theirs or ours for ours, theirs in self.renames.items() if is_known_column(ours)}
        return {name: value for name, value in columns.items() if name not in replaced_names} | self.renamed(columns)

    def renamed(self, record: Record) -> Record:
        """The cells that --columns names."""
        names = set(map(column_name, record))
        cells = {ours: cell_at(record, theirs) for ours, theirs in self.renames.items() if theirs}
        return {ours: cell for ours, cell in cells.items() if cell is not None or self.renames[ours] in names}

    def for_rewards(self, record: Record) -> Record:
        """As the file has it, and with the columns that --columns adds for a reward."""
        if self.data_kind != DataKind.TASKS or not self.renames:
            return record
        is_ours = {*PROMPT_COLUMNS, *CONTEXT_COLUMNS}
        return record | {name: cell for name, cell in self.renamed(record).items() if name not in is_ours}

    def layout_of(self, record: Record) -> Layout | None:
        """By the record's own columns. Where layouts share a table, those are the ones that it fills."""
        lists = frozenset(
            name
            for name in record.keys() & {*LIST_COLUMNS, *SCORE_COLUMNS, "output"}
            if self.holds_answers(record, name)
        )
        filled = frozenset(name for name, cell in record.items() if cell is not None and cell != "" and cell == cell)
        named = frozenset(ours for ours, theirs in self.renames.items() if theirs)
        layout = find_layout(filled, lists, named, self.data_kind)
        if not (layout and layout.prompt):
            layout = find_layout(frozenset(record), lists, named, self.data_kind)
        if layout and layout.answers == ("chosen", "rejected") and re.fullmatch(SIDE, str(record["chosen"]).lower()):
            judged = find_layout(filled - {"rejected"}, lists, named, self.data_kind)  # they may name the sides
            layout = judged if judged and judged.name == JUDGED else layout
        if layout and layout not in self.layouts:
            self.layouts.add(layout)
            read = record.keys() & {*layout.columns, *CONTEXT_COLUMNS, OPTIONS_COLUMN}
            if self.reads_margin(layout):
                read |= record.keys() & {"margin"}
            fate = "for the reward" if self.data_kind == DataKind.TASKS else "not read"
            unread = f"; {fate}: {', '.join(sorted(record.keys() - read))}" if record.keys() - read else ""
            say(f"layout: {layout.name} (columns {', '.join(sorted(read))}{unread})")
            unused = named - read
            if unused and self.data_kind != DataKind.TASKS:
                say(f"--columns has no effect on {', '.join(sorted(unused))} in this layout.")
        return layout

    def reads_margin(self, layout: Layout) -> bool:
        return self.data_kind == DataKind.SCORED and layout.name in (PAIR, JUDGED)

    def holds_answers(self, record: Record, name: str) -> bool:
        """To a demonstration, an `output` without scores is one answer, even if it looks like a list."""
        is_one = (
            name == "output" and self.data_kind == DataKind.DEMONSTRATIONS and record.keys().isdisjoint(SCORE_COLUMNS)
        )
        return not (is_one and isinstance(record[name], str)) and bool(as_answer_list(record[name]))

    def check_head(self, head: list[Any]) -> None:
        if not head:
            raise UserError("expected records with named columns, such as prompt, chosen and rejected.")
        records = [self.normalize(number, record) for number, record in enumerate(head, 1)]
        columns = list(dict.fromkeys(column_name(name) for record in head for name in record))
        found = f"Columns found: {', '.join(columns)[:300]}."
        present = {self.renames[ours] for record in head for ours in self.renamed(record)}
        if missing := set(self.renames.values()) - {"", *present}:
            raise UserError(f"--columns names {', '.join(sorted(missing))}, which the data lacks. {found}")
        layouts = list(filter(None, map(self.layout_of, records)))
        if not layouts:
            example = "prompt=NAME"
            if self.data_kind == DataKind.DEMONSTRATIONS:
                example += ",completion=NAME"
            elif not self.data_kind.is_prompts:
                example += ",chosen=NAME,rejected=NAME"
            raise UserError(f"unknown layout. {found} Name yours with --columns {example}.")
        self.has_prompt_column = any(layout.prompt for layout in layouts)

        def varies(name: str | None) -> bool:
            return len({str(record.get(name or "")) for record in records}) > 1

        if len(set(layouts)) == 1 and (prompt := layouts[0].prompt) and not varies(prompt):
            for name in filter(varies, ("question", "query", "problem")):
                raise UserError(
                    f"`{prompt}` is the same in the first {len(records)} records, and `{name}` is not. Add that to the "
                    f"prompt with --columns input={name}, or leave it out with --columns {name}=."
                )

    def __iter__(self) -> Iterator[Conversation]:
        say(self.name)
        try:
            records = self.records()
            self.check_head(head := list(itertools.islice(records, 100)))
            records = itertools.chain(head, records)
            judged = []
            for self.total, record in enumerate(with_progress(records), 1):
                with self.notes.dropping(self.total):
                    layout = self.layout_of(columns := self.normalize(self.total, record))
                    if layout is None:
                        raise Unusable("columns of no known layout")
                    if layout.judgement or layout.name == RANKED:
                        judged.append((self.total, columns, layout))
                    else:
                        ranking = Ranking(
                            [columns[name] for name in layout.answers], [1.0, 0.0][: len(layout.answers)], ""
                        )
                        conversation = self.conversation(self.total, columns, layout, ranking)
                        yield conversation._replace(record=self.for_rewards(record))
            yield from self.judged_conversations(judged)
            if not self.has_prompt_column and self.notes.drops().get("no prompt", 0) > self.total / 5:
                raise UserError(
                    "no prompt found. Name its column with --columns prompt=NAME or, if the answers are plain texts "
                    "that begin with it, pass --raw."
                )
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from error

    def judged_conversations(self, entries: list[tuple[int, Record, Layout]]) -> Iterator[Conversation]:
        judge = Judge(entries, self.options.labels)
        groups: dict[Any, list[tuple[int, Record, Layout]]] = defaultdict(list)
        for number, record, layout in entries:
            stands_alone = layout.name != ROWS or (
                has_thumb(layout) and self.data_kind in (DataKind.LABELLED, DataKind.DEMONSTRATIONS)
            )
            shared: list[Any] = [record.get(name) for name in (layout.prompt or "", *CONTEXT_COLUMNS)]
            with self.notes.dropping(number):
                if not layout.answers:  # the answer is the conversation's last turn
                    shared[0] = as_messages(unpack_messages(shared[0]))[:-1]
                groups[number if stands_alone else str(shared)].append((number, record, layout))
        for (number, record, layout), *others in with_progress(iter(groups.values())):
            with self.notes.dropping(number):
                if layout.name != ROWS:
                    ranking = judge.ranking(number, record, layout)
                else:
                    rows, column = [record, *(entry[1] for entry in others)], layout.judgement[0]
                    for other, _, _ in others:
                        self.notes.add(JOINED, other)
                    cells = [row.get(layout.answers[0] if layout.answers else layout.prompt or "") for row in rows]
                    is_unjudged = (
                        self.data_kind == DataKind.DEMONSTRATIONS and not others and as_thumb(record[column]) != 0
                    )
                    ranking = (
                        Ranking(cells, [1], "")
                        if is_unjudged
                        else judge.scores(column, [row.get(column) for row in rows], number, cells)
                    )
                yield self.conversation(number, record, layout, ranking)
        if self.options.labels and not judge.was_needed:
            say(f"--labels has no effect on {self.name}.")

    def conversation(self, number: int, record: Record, layout: Layout, ranking: Ranking) -> Conversation:
        prompt, tools = prompt_cell(record, layout)
        cells = with_arena_turns(without_tag_as_prompt(Cells(record, layout, prompt, ranking)))
        parse = self.parser.for_layout(cells.layout)
        parsed = parse(cells)
        if parse == self.parser.plain_text:
            return Conversation(number, [], parsed.answers, None, record)
        if parse == self.parser.best_answer and ranking.why == UNSCORED:
            self.notes.add("of a list of answers, the first is taken", number)
        if not cells.layout.prompt:
            self.check_shared_beginning(parsed.prompt, cells)

        system = self.options.system_prompt
        conversation = Conversation(
            number=number,
            prompt=complete_prompt(parsed.prompt, record, cells.layout, self.chat, system, at_start=parsed.earlier > 0),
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
        """Answers often begin alike, so beside another column of text that is no proof of a prompt."""
        if not (self.chat.templated and prompt and prompt[-1]["role"] == LITERAL):
            return
        others = (cell for name, cell in cells.record.items() if name not in cells.layout.answers)
        has_other_text = any(cell for cell in others if isinstance(cell, str | list | dict))
        if (has_other_text or self.has_prompt_column) and not self.chat.is_rendered(prompt[-1]["content"]):
            raise Unusable("no prompt")

    def note_unread(self, conversation: Conversation, layout: Layout) -> None:
        cells = (conversation.record.get(column) for column in (*layout.columns, "history"))
        for key in sorted(set().union(*map(unread_keys, cells))):
            self.notes.add(f"a message's `{key[:40]}` is not read", conversation.number)
        for name in conversation.template_options or {}:
            if not self.chat.has_option(str(name)):
                self.notes.add(f"the chat template has no option `{str(name)[:40]}`", conversation.number)

    def report(self, kept: int) -> None:
        say(f"kept {kept} of {self.total} records")
        self.notes.show()
        if not kept:
            notes = "; ".join(self.notes.records)
            raise UserError(f"{self.name}: no usable record ({notes}). Check the data and --columns.")
        faults = {reason: count for reason, count in self.notes.drops().items() if reason not in (TIE, REPEATED, BAD)}
        if sum(faults.values()) > max(self.total / 2, 10) and not self.options.export_data:
            raise UserError(
                f"{self.name}: most records are unusable (dropped, {max(faults, key=faults.__getitem__)}). Check the "
                "data and --columns. To train on the rest, write it to a file with --export-data."
            )
