"""Reads a row that has a question in one column and its answer in another."""

import contextlib
from collections.abc import Mapping
from typing import Any

from megamm.data.sources.formats import names
from megamm.data.sources.formats.fields import Fields, is_blank
from megamm.data.sources.formats.messages import is_part, parse_history, parse_messages, turn_of
from megamm.data.sources.formats.partial_turn import PartialTurn
from megamm.data.sources.json_text import parse_field
from megamm.errors import BadSample


def read_question(row: Fields, needs_answer: bool) -> list[PartialTurn]:
    """Returns the row's turns, or none if it has no question or lacks an answer that it needs."""
    asking, answering = _chosen_pair(row)
    if asking is None or (answering is None and needs_answer):
        return []
    reading, question = row.reading, _as_messages(row.take(asking))
    turns = parse_history(row.take("history"), reading)
    if _are_messages(question):
        context = parse_messages(question, reading)
        for turn in context:
            turn.trained = False  # TRL trains only the completion.
        turns += context
    else:
        if asking == "instruction" and isinstance(question, str):
            question = _with_input(question, row)
        turns += turn_of("user", question, reading)
    return turns + (read_answer(row, answering, needs_answer) if answering else [])


def read_answer(row: Fields, name: str, is_needed: bool) -> list[PartialTurn]:
    answer = _as_messages(row.peek(name))
    if name in ("answers", "targets"):  # VQA lists every accepted answer, and ms-swift trains the first.
        if not (accepted := _accepted(name, row.take(name))):
            if is_needed:
                raise BadSample(f"has no answer in `{name}`. Add one or remove the row.")
            return []
        answer, *others = accepted
        row.reading.other_answers = tuple(str(one) for one in others if isinstance(one, str | int | float))
    elif isinstance(answer, list) and answer and all(isinstance(option, str) for option in answer):
        answer = row.take_first_item(name, answer)
    row.drop([name])
    return parse_messages(answer, row.reading) if _are_messages(answer) else turn_of("assistant", answer, row.reading)


def _chosen_pair(row: Fields) -> tuple[str | None, str | None]:
    pairs = [pair for pair in names.PAIRS if all(name in row for name in pair)]
    if pairs:
        return next((pair for pair in pairs if all(map(row.filled, pair))), pairs[0])
    return row.filled(*names.QUESTIONS), row.first(*names.ANSWERS)


def _with_input(instruction: str, row: Fields) -> str:
    """Returns the instruction with Alpaca's `input`, or Dolly's `context`."""
    name = row.first("input", "context")
    if name is None or not isinstance(row.peek(name), str | int | float):
        return instruction
    return "\n".join(text for text in (instruction, str(row.take(name))) if text)


def _accepted(name: str, answers: Any) -> list[Any]:
    if isinstance(answers, str) and answers.lstrip().startswith(("['", '["', "[{", "{'", '{"', "[]")):
        answers = parse_field(f"`{name}`", answers)
    if isinstance(answers, Mapping) and not is_blank(answers):  # SQuAD's {text: [...], answer_start: [...]}
        answers = answers.get("text", answers.get("answer", answers))
    if not isinstance(answers, list | tuple) or _are_messages(answers):
        return [answers]
    return list(map(_unwrapped, answers))


def _unwrapped(answer: Any) -> Any:
    if isinstance(answer, Mapping) and not is_part(answer):  # VQAv2's {answer, answer_confidence, answer_id}
        return answer.get("answer", answer.get("text", answer))
    return answer


def _as_messages(value: Any) -> Any:
    """Parses messages that a table's cell holds as text. Any other text stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith("[{") and "role" in value:
        with contextlib.suppress(BadSample):
            if _are_messages(parsed := parse_field("messages", value)):
                return parsed
    return value


def _are_messages(value: Any) -> bool:
    """Returns whether the value lists messages. A list of people may have a `role` too, but no `content` beside it."""
    return isinstance(value, list) and any(
        isinstance(item, Mapping) and "role" in item and not item.keys().isdisjoint(("content", "value", "tool_calls"))
        for item in value
    )
