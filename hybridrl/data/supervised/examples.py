"""What the columns of a supervised row mean: a chat, a prompt with its replies, plain text, or tokens."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hybridrl.config.sections.examples import DPODataConfig, ExamplesConfig, SFTDataConfig
from hybridrl.data.errors import DataError, column_error
from hybridrl.data.images import RowImage, is_about_images, read_images
from hybridrl.data.layout import CHAT_COLUMNS, PROMPT_COLUMNS, SYSTEM_COLUMNS, find_column
from hybridrl.data.messages import ARGUMENT_KEYS, Message, common_length, from_pairs, to_chat, to_messages
from hybridrl.data.readers.cells import missing, nested, simple, structure, without_null_keys, without_nulls

# The columns that need no key, in the order in which they are tried.
_PROMPTS = (*(name for name in PROMPT_COLUMNS if name not in (*CHAT_COLUMNS, "text")), *CHAT_COLUMNS)
_REPLIES = ("completion", "response", "output", "solution", "answer", "target")
_TRL_REPLIES = ("completion", "chosen")

Content = list[Message] | str


@dataclass
class Example:
    """The prompt and the replies are all chats, or all text. A whole chat or text is one reply to an empty prompt."""

    origin: str
    columns: list[str]  # Those that it was made of.
    prompt: Content
    replies: list[Any]  # One, or the chosen and the rejected. In a row of tokens, the ids and which are trained on.
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    images: list[RowImage] = field(default_factory=list)

    def error(self, problem: str) -> DataError:
        return column_error(self.origin, self.columns[-1], problem)


class _Row:
    def __init__(
        self, raw: dict[str, Any], origin: str, config: ExamplesConfig, section: str, takes_images: bool
    ) -> None:
        self.origin, self.config, self.section = origin, config, section
        self.values = {str(name): value for name, value in nested(without_nulls(raw, origin), origin).items()}
        self._names = dict.fromkeys(map(str, raw))
        tools = self.first(config.tools_key)  # In a schema a null is a value.
        self.values |= {
            name: without_null_keys(value, but=ARGUMENT_KEYS) for name, value in self.values.items() if name != tools
        }
        self.slots: list[Any] | None = [] if takes_images else None

    def find(self, setting: str, names: Sequence[str] = ()) -> str | None:
        """The column that the key `setting` names, which must exist; or without that key, the first of `names`."""
        if (given := self.config.get(setting)) is None:
            return self.first(*names)
        if found := self.first(given):
            return found
        outer, _, inner = given.partition(".")
        if inner and (column := self.first(outer)):
            self.values[given] = self.inside(column, inner.split("."))
            return given
        raise self.missing(given, setting)

    def require_first(self, setting: str, names: Sequence[str]) -> None:
        """A null is no reason to read another column in its place."""
        chosen = find_column(self._names, *names) if self.config.get(setting) is None else None
        if chosen and chosen not in self.values:
            raise self.missing(chosen, setting)

    def first(self, *names: str) -> str | None:
        return find_column(self.values, *names) if names else None

    def missing(self, name: str, setting: str) -> DataError:
        return missing(self.values, self.origin, name, f"{self.section}.{setting}")

    def inside(self, column: str, keys: Sequence[str]) -> Any:
        value = structure(self.values, self.origin, column, dict)
        for key in keys:
            if not isinstance(value, dict) or key not in value:
                raise column_error(self.origin, column, f"there is no {key!r} in {reprlib.repr(value)}.")
            value = value[key]
        return value

    def content(self, column: str, keys: Sequence[str] = (), slots: list[Any] | None = None) -> Content:
        """Text stays text. The images' places go into `slots`, or else into the row's."""
        value, slots = self.values[column], self.slots if slots is None else slots
        value = self.inside(column, keys) if keys and isinstance(value, dict) else value
        value = value[0] if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str) else value
        value = str(value) if type(value) in (int, float) else simple(value)
        try:
            if isinstance(value, list):  # A reply may be empty, as a prompt may not.
                return to_chat(from_pairs(value) or value, slots)
            if isinstance(value, str) and not value.strip():
                return value
            messages = to_messages(value, slots)
        except ValueError as error:
            raise column_error(self.origin, column, str(error)) from error
        return value if messages == [{"role": "user", "content": value}] else messages

    def text(self, column: str | None) -> str:
        value = self.values[column] if column else ""
        if type(value) not in (str, int, float):
            raise column_error(self.origin, str(column), f"expected text, got {reprlib.repr(value)}.")
        return str(value)

    @property
    def system(self) -> str:
        given = self.config.system_prompt_key
        own = self.text(self.first(given) if given else self.first(*SYSTEM_COLUMNS))
        return own if own.strip() else self.config.system_prompt or ""

    def with_system(self, chat: list[Message]) -> list[Message]:
        adds = self.system and chat and chat[0]["role"] != "system"
        return [{"role": "system", "content": self.system}, *chat] if adds else chat

    def template_kwargs(self) -> dict[str, Any]:
        kwargs = dict(structure(self.values, self.origin, self.first("chat_template_kwargs") or "", dict))
        if column := self.first(self.config.enable_thinking_key):
            flag = str(self.values[column]).strip().lower()
            if flag not in ("true", "false", "1", "0", "1.0", "0.0", ""):
                raise column_error(self.origin, column, f"expected true or false, got {reprlib.repr(flag)}.")
            kwargs |= {"enable_thinking": flag[0] in "t1"} if flag else {}
        tools = structure(self.values, self.origin, self.first(self.config.tools_key) or "", list)
        return kwargs | ({"tools": tools} if tools else {})


def parse_example(
    raw: dict[str, Any], origin: str, config: ExamplesConfig, section: str, takes_images: bool
) -> Example:
    """`section` is where `config` stands, for the messages. `takes_images` says that the model takes images."""
    row = _Row(raw, origin, config, section, takes_images)
    for name in ("videos", "audios", *(() if takes_images else (config.image_key, "image"))):
        if row.values.get(name):
            raise column_error(origin, name, f"this model reads only text{' and images' if takes_images else ''}.")
    if isinstance(config, DPODataConfig):
        example = _preference(row)
    else:
        assert isinstance(config, SFTDataConfig)
        example = _demonstration(row, config)
    example.template_kwargs = row.template_kwargs()
    if row.slots is not None:
        column = row.first(config.image_key, "image") or config.image_key
        slots = row.slots if column in raw or is_about_images(row.slots, row.values, map(str, raw)) else []
        example.images = read_images(slots, row.values.get(column), origin, example.columns[0], column)
    return example


def _demonstration(row: _Row, config: SFTDataConfig) -> Example:
    paired = config.prompt_key or config.response_key
    if not (paired or config.messages_key or config.text_key):
        if column := row.first("input_ids"):
            return _tokens(row, column)
        paired = row.first("prompt") and row.first("completion")
    if config.text_key:
        return _plain(row)
    if (config.messages_key or not paired) and (column := row.find("messages_key", CHAT_COLUMNS)):
        chat = row.content(column)
        if isinstance(chat, str) or not any(message["role"] == "assistant" for message in chat):
            raise column_error(row.origin, column, f"expected a chat with an assistant's turn: {reprlib.repr(chat)}.")
        return Example(row.origin, [column], [], [row.with_system(chat)])
    prompt, reply = row.find("prompt_key", _PROMPTS), row.find("response_key", _REPLIES)
    if prompt and reply:
        row.require_first("prompt_key", _PROMPTS)
        row.require_first("response_key", _REPLIES)
        return _pair(row, _prompt(row, prompt), [row.content(reply, config.response_dict_keys)], [prompt, reply])
    if not paired and row.first("text"):
        return _plain(row)
    if prompt or reply:
        raise row.missing("response", "response_key") if prompt else row.missing("prompt", "prompt_key")
    raise DataError(
        f"{row.origin}: no column holds an example. The row has: {', '.join(row.values) or 'nothing'}. Name one in "
        f"{row.section}.messages_key or .text_key, or two in {row.section}.prompt_key and .response_key."
    )


def _plain(row: _Row) -> Example:
    column = row.find("text_key", ["text"])
    return Example(row.origin, [str(column)], "", [row.text(column)])


def _tokens(row: _Row, column: str) -> Example:
    """As TRL's data sets are once it has prepared them."""

    def numbers(name: str) -> list[int]:
        found = structure(row.values, row.origin, name, list)
        if not all(isinstance(number, int) for number in found) or (name != column and len(found) != len(ids)):
            raise column_error(row.origin, name, f"expected a whole number for each token, got {reprlib.repr(found)}.")
        return found

    ids = numbers(column)
    flags: list[list[Any]] = [[True] * len(ids)]
    flags += [numbers(name) for name in ("attention_mask", "completion_mask", "assistant_masks") if name in row.values]
    if "labels" in row.values:
        if any(label not in (token, -100) for label, token in zip(numbers("labels"), ids, strict=True)):
            raise column_error(row.origin, "labels", f"each must be -100 or the token at its place in {column}.")
        flags.append([label != -100 for label in numbers("labels")])  # type: ignore[misc]
    if "seq_lengths" in row.values or ("attention_mask" in row.values and numbers("attention_mask")[:1] == [0]):
        raise column_error(row.origin, column, "the row is packed, or padded on the left. Give each sequence as it is.")
    return Example(row.origin, [column], "", [(ids, [all(each) for each in zip(*flags, strict=True)])])


def _prompt(row: _Row, column: str) -> Content:
    prompt = row.content(column, row.config.prompt_dict_keys)
    if column.lower() == "instruction" and isinstance(prompt, str) and row.text(more := row.first("input")).strip():
        prompt = f"{prompt}\n\n{row.content(str(more))}"  # Alpaca's layout.
    if (more := row.first("history")) and (history := structure(row.values, row.origin, more, list)):
        row.values[more] = history
        return _as_chat(row.content(more), "user") + _as_chat(prompt, "user")
    return prompt


def _preference(row: _Row) -> Example:
    columns = []
    for name in ("chosen", "rejected"):
        if not (column := row.find(f"{name}_key", [name])):
            raise row.missing(name, f"{name}_key")
        columns.append(column)
    replies = [row.content(columns[0]), row.content(columns[1], slots=None if row.slots is None else [])]
    chats = [reply for reply in replies if isinstance(reply, list)]
    # Beside whole chats, a column with the prompt only repeats it.
    whole = len(chats) == 2 and all(chat and chat[0]["role"] != "assistant" for chat in chats)
    if not whole and (column := row.find("prompt_key", _PROMPTS)):
        return _pair(row, _prompt(row, column), replies, [column, *columns])
    if len(chats) == 1 or (chats and not whole):
        raise row.missing("prompt", "prompt_key")
    common = common_length(*(reply[:-1] for reply in replies))
    if not chats:
        common -= str(replies[0])[:common].endswith(" ")  # A token starts with its space.
        return Example(row.origin, columns, replies[0][:common], [reply[common:] for reply in replies])
    if not common or any(chat[common]["role"] != "assistant" for chat in chats):
        raise column_error(row.origin, columns[1], "the two chats must be alike up to a turn of the assistant.")
    return Example(row.origin, columns, row.with_system(chats[0][:common]), [chat[common:] for chat in chats])


def _pair(row: _Row, prompt: Content, replies: list[Content], columns: list[str]) -> Example:
    style = row.config.text_pairs
    if style == "auto":
        is_trls = columns[0].lower() == "prompt" and columns[1].lower() in _TRL_REPLIES
        style = "plain" if is_trls and not (row.system or row.template_kwargs() or row.slots) else "chat"
    if style == "plain" and all(isinstance(part, str) for part in (prompt, *replies)):
        return Example(row.origin, columns, prompt, replies)
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise column_error(row.origin, columns[0], "the prompt is empty.")
    chats = [_as_chat(reply, "assistant") for reply in replies]
    for column, chat in zip(columns[1:], chats, strict=True):
        if not chat or chat[0]["role"] != "assistant":
            raise column_error(row.origin, column, "a reply must begin with a turn of the assistant.")
    return Example(row.origin, columns, row.with_system(_as_chat(prompt, "user")), chats)


def _as_chat(content: Content, role: str) -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content
