"""What the columns of a row mean."""

import reprlib
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from hybridrl.data.errors import DataError, column_error, file_of
from hybridrl.data.images import RowImage, is_about_images, read_images
from hybridrl.data.layout import (
    ANSWER_COLUMNS,
    CHAT_COLUMNS,
    PROMPT_COLUMNS,
    SYSTEM_COLUMNS,
    TRUTH_COLUMNS,
    VERL_TRUTH,
    column_names,
    find_column,
    fold,
    look_up,
)
from hybridrl.data.messages import ARGUMENT_KEYS, Message, to_messages
from hybridrl.data.readers import check_record
from hybridrl.data.readers.cells import missing, nested, parsed, simple, structure, without_null_keys, without_nulls

if TYPE_CHECKING:
    from hybridrl.config.sections.data import DataConfig


@dataclass(frozen=True)
class Row:
    origin: str
    columns: dict[str, Any]
    messages: list[Message]
    tools: list[dict] | None
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    images: list[RowImage] = field(default_factory=list)
    prompt_column: str = "prompt"
    answer_column: str | None = None
    """Unless it is verl's."""
    inferred: bool = False
    """Whether `data.infer_columns` made a difference."""


class Truths:
    """Whether the rows of each file and data source have something for a reward to compare with."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._lacking: dict[tuple[str, str], Row | None] = {}  # The first row, while none has a truth.
        self._elsewhere: dict[str, tuple[Row, str]] = {}  # A source's first row with its answer in another column.

    def note(self, row: Row) -> None:
        group = file_of(row.origin), row.data_source
        if row.ground_truth not in (None, ""):
            self._lacking[group] = None
            return
        self._lacking.setdefault(group, row)
        filled = {name: value for name, value in row.columns.items() if _answer(value) is not None}
        if other := find_column(filled, *TRUTH_COLUMNS):
            self._elsewhere.setdefault(row.data_source, (row, other))

    def require(self, sources: Container[str]) -> None:
        otherwise = "or if the reward needs none, set data.require_ground_truth=false."
        for row, other in (found for source, found in self._elsewhere.items() if source in sources):
            raise DataError(
                f"{row.origin} has {other!r}, but nothing in {row.answer_column or VERL_TRUTH!r}, from which its "
                f"file's truths are read. Put all answers in one column, or name it in data.answer_key, {otherwise}"
            )
        for (file, source), first in self._lacking.items():
            if first and source in sources:
                raise DataError(
                    f"The reward reads a ground truth, but no row of {self._key} has one in {file}, for the data "
                    f"source {source!r}. {first.origin} has: {', '.join(map(str, first.columns))}. Name the column in "
                    f"data.answer_key, {otherwise}"
                )


def parse_row(
    raw: Any, origin: str, config: "DataConfig", with_images: bool = False, of_file: Mapping[str, None] | None = None
) -> Row:
    """`of_file` has the `column_names` of the row's file: a null is no reason to read another column in its place."""
    columns, of_file = without_nulls(check_record(raw, origin), origin), of_file or column_names(raw)
    own = (config.reward_fn_key, config.image_key, config.agent_key, "reward_model", "extra_info", "tools")
    names = list(columns)
    if config.infer_columns:
        spellings = {fold(name): name for name in own if name not in columns}
        columns = {spellings.get(fold(name), name): value for name, value in columns.items()}
    respelled = list(columns) != names
    columns = nested(columns, origin, but=(config.prompt_key, config.reward_fn_key, config.image_key, config.agent_key))
    for name in ("videos", "audios"):
        if columns.get(name):
            raise column_error(origin, name, "only text and images are supported.")
    if columns.get(config.image_key) and not with_images:
        raise column_error(origin, config.image_key, "only text prompts suit this model, which has no vision tower.")
    key = _prompt_column(columns, origin, config, of_file)
    slots: list[Any] = []
    messages, images = _messages(look_up(columns, key), origin, key, slots if with_images else None), []
    if with_images:  # The columns are kept apart from the images.
        slots = slots if config.image_key in of_file or is_about_images(slots, columns, of_file) else []
        images = read_images(
            slots, without_null_keys(columns.pop(config.image_key, None)), origin, key, config.image_key
        )
        columns |= {key: messages} if any(slots) else {}
    row = Row(
        origin=origin,
        columns=columns,
        messages=messages,
        tools=_tools(columns, origin),
        data_source=_data_source(columns, origin, config),
        ground_truth=_ground_truth(columns, origin),
        extra_info=structure(columns, origin, "extra_info", dict),
        images=images,
        prompt_column=key,
        inferred=respelled or key != config.prompt_key,
    )
    if config.infer_columns:
        chosen = _answer_column(of_file, (key, *own))
        answer = _answer(look_up(columns, chosen)) if chosen else None
        found = replace(row, ground_truth=answer, answer_column=chosen) if chosen else row
        if columns.get("reward_model", "") == "":
            found = _flat(found, config, {key, *own})
        row = row if found == row else replace(found, inferred=True)
    if config.answer_key:
        if (answer := _answer(look_up(columns, config.answer_key))) is None:
            raise missing(columns, origin, config.answer_key, "data.answer_key")
        row = replace(row, ground_truth=answer, answer_column=config.answer_key)
    return _with_system(row, config.system_prompt)


def _prompt_column(columns: dict[str, Any], origin: str, config: "DataConfig", of_file: Mapping[str, None]) -> str:
    key = config.prompt_key
    if key in columns:
        return key
    if config.infer_columns and (chosen := find_column(of_file, *(PROMPT_COLUMNS if key == "prompt" else [key]))):
        if found := find_column(columns, chosen):
            return found
        key = chosen
    if "." in key and look_up(columns, key) is not None:
        return key
    raise missing(columns, origin, key, "data.prompt_key")


def _answer_column(of_file: Mapping[str, None], taken: tuple[str, ...]) -> str | None:
    if VERL_TRUTH in of_file:
        return None
    folded = set(map(fold, taken))
    return find_column({name: None for name in of_file if fold(name) not in folded}, *ANSWER_COLUMNS)


def _flat(row: Row, config: "DataConfig", taken: set[str]) -> Row:
    """A row without verl's `reward_model`: its other columns say what they hold by their names."""
    columns, messages, kind = row.columns, list(row.messages), fold(row.prompt_column)
    rest = {name: value for name, value in columns.items() if name not in taken}
    column, answer = row.answer_column, row.ground_truth
    continued = config.apply_chat_template_kwargs.get("continue_final_message")
    if kind in CHAT_COLUMNS and messages[-1]["role"] == "assistant" and len(messages) > 1 and not continued:
        reply = messages.pop()["content"]  # A finished chat: the policy writes this reply anew.
        column, answer = (column, answer) if column else (row.prompt_column, reply)
    if kind == "instruction" and (name := find_column(rest, "input")) and (given := str(rest.pop(name)).strip()):
        messages[-1] = messages[-1] | {"content": f"{messages[-1]['content']}\n\n{given}"}
    if (name := find_column(rest, "history")) and isinstance(history := parsed(rest[name]), list) and history:
        messages[:0] = _messages(history, row.origin, name, None)
        del rest[name]
    system = rest.pop(name) if (name := find_column(rest, *SYSTEM_COLUMNS)) and isinstance(rest[name], str) else None
    extra_info = row.extra_info if "extra_info" in columns else {name: simple(value) for name, value in rest.items()}
    row = replace(row, messages=messages, ground_truth=answer, extra_info=extra_info, answer_column=column)
    return _with_system(row, system)


def _with_system(row: Row, text: str | None) -> Row:
    if not (text and text.strip()) or any(message["role"] == "system" for message in row.messages):
        return row
    return replace(row, messages=[{"role": "system", "content": text}, *row.messages])


def _answer(value: Any) -> Any:
    """An empty cell is no answer."""
    return value.strip() or None if isinstance(value, str) else simple(value)


def _messages(prompt: Any, origin: str, key: str, slots: list[Any] | None) -> list[Message]:
    try:
        return to_messages(without_null_keys(prompt, but=ARGUMENT_KEYS), slots)
    except ValueError as error:
        raise column_error(origin, key, str(error)) from error


def _data_source(columns: dict[str, Any], origin: str, config: "DataConfig") -> str:
    key = config.reward_fn_key
    if key not in columns and key != "data_source":  # The user named this column, so it is not optional.
        raise missing(columns, origin, key, "data.reward_fn_key")
    source = columns.get(key, "")
    listed = parsed(source) if isinstance(source, str) and source.startswith("[") else source
    source = listed[0] if isinstance(listed, list) and len(listed) == 1 else source
    if not isinstance(source, str | int):
        raise column_error(origin, key, f"expected a name, got {reprlib.repr(source)}.")
    return str(source).strip() or config.default_source


def _ground_truth(columns: dict[str, Any], origin: str) -> Any:
    inside = structure(columns, origin, "reward_model", dict)
    return inside[name] if (name := find_column(inside, "ground_truth", "groundtruth")) else None


def _tools(columns: dict[str, Any], origin: str) -> list[dict] | None:
    tools = structure(columns, origin, "tools", list)
    if not all(isinstance(tool, dict) for tool in tools):
        raise column_error(origin, "tools", f"expected a list of JSON schemas, got {reprlib.repr(tools)}.")
    return tools or None
