"""From messages to the token ids that the model is sent."""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, Any

from hybridrl.data.chat.template import chat_template
from hybridrl.data.errors import column_error, first_line
from hybridrl.data.processor import Processor
from hybridrl.data.rows import Row

if TYPE_CHECKING:
    from hybridrl.config.sections.data import DataConfig

_CHARACTERS_AT_A_TIME = 1 << 20  # A tokenizer takes some hundred bytes of memory for each.
_CHARACTERS_PER_TOKEN = 6  # A first guess, on the high side.
_MARGIN = 64  # Tokens near a cut, which may differ from those of the whole text.


class Ends(list[int]):
    """The first and the last tokens of a text: enough to refuse it, or to cut it on any side."""


def encode_within(encode: Callable[[str], list[int]], text: str, limit: int) -> list[int]:
    """The text's tokens, or its `Ends` if it has far more than `limit`, at a cost that its length does not set."""
    size = _CHARACTERS_PER_TOKEN * (limit + _MARGIN)
    while 3 * size < len(text):
        head, tail = encode(text[:size]), encode(text[-size:])
        if min(len(head), len(tail)) > limit + _MARGIN:
            return Ends(head[:limit] + tail[-limit:])
        size *= 2
    return encode(text)


def encode_prompts(
    rows: Sequence[Row], tokenizer: Any, config: "DataConfig", processor: Processor | None = None
) -> list[list[int]]:
    encoded: list[list[int]] = []
    parts = (total // _CHARACTERS_AT_A_TIME for total in accumulate(map(_characters, rows)))
    # One call of the template takes one list of tools.
    for _, group in groupby(rows, key=lambda row: (repr(row.tools), next(parts), _is_long(row, config))):
        encoded += _encode_or_blame(list(group), tokenizer, config, processor)
    return encoded


def _characters(row: Row) -> int:
    return sum(len(message["content"]) for message in row.messages)


def _is_long(row: Row, config: "DataConfig") -> bool:
    return not row.images and _characters(row) > 3 * _CHARACTERS_PER_TOKEN * (config.max_prompt_length + _MARGIN)


def _encode_or_blame(
    rows: list[Row], tokenizer: Any, config: "DataConfig", processor: Processor | None
) -> list[list[int]]:
    try:
        return _encode(rows, tokenizer, config, processor)
    except Exception as error:  # A template can raise anything.
        if len(rows) > 1:
            return [ids for row in rows for ids in _encode_or_blame([row], tokenizer, config, processor)]
        problem = f"cannot be tokenised: {first_line(error)}"
        raise column_error(rows[0].origin, rows[0].prompt_column, problem) from error


def _encode(rows: list[Row], tokenizer: Any, config: "DataConfig", processor: Processor | None) -> list[list[int]]:
    tools, template_kwargs, prefix = rows[0].tools, config.apply_chat_template_kwargs, config.reply_prefix or ""
    # The tokenizer's warning about long inputs would be about prompts that are cut or dropped next.
    quiet, long = {"verbose": False}, _is_long(rows[0], config)

    def encode(texts: list[str], **options: bool) -> list[list[int]]:
        def ids(text: Any) -> Any:
            return tokenizer(text, **options, **quiet)["input_ids"]

        return [encode_within(ids, text, config.max_prompt_length) for text in texts] if long else ids(texts)

    if config.use_chat_template and (tokenizer.chat_template or template_kwargs.get("chat_template")):
        kwargs = {"add_generation_prompt": not template_kwargs.get("continue_final_message"), "tokenizer_kwargs": quiet}
        kwargs |= template_kwargs | {"tokenize": True, "return_dict": False} | ({"tools": tools} if tools else {})
        template, images = chat_template(tokenizer, template_kwargs), any(row.images for row in rows)
        chats = [template.shown(row.messages, bool(row.images)) for row in rows]
        if processor and images:  # Each has as many placeholders as it will have features.
            texts = tokenizer.apply_chat_template(chats, **kwargs | {"tokenize": False})
            texts = [
                expanded(text, [image.size for image in row.images], processor) if row.images else text
                for text, row in zip(texts, rows, strict=True)
            ]
            encoded = encode([text + prefix for text in texts], add_special_tokens=False)
        elif prefix or long:  # As one text, since tokens may merge across the joint.
            texts = tokenizer.apply_chat_template(chats, **kwargs | {"tokenize": False})
            encoded = encode([text + prefix for text in texts], add_special_tokens=False)
        else:
            encoded = tokenizer.apply_chat_template(chats, **kwargs)
    elif tools or any(row.images for row in rows):
        raise ValueError("the row has tools or images, and there is no chat template to show them with.")
    else:
        texts = ["\n\n".join(message["content"] for message in row.messages) + prefix for row in rows]
        encoded = encode(texts)
    if not all(encoded):
        raise ValueError("it gives no tokens.")
    return encoded


def expanded(text: str, sizes: Sequence[tuple[int, int]], processor: Processor) -> str:
    first, *rest = text.split(marker := processor.marker)
    if len(rest) != len(sizes):
        raise ValueError(f"it has {len(sizes)} images, and {marker} {len(rest)} times after the chat template.")
    return first + "".join(processor.text(*size) + after for size, after in zip(sizes, rest, strict=True))


def truncate(ids: list[int], length: int, side: str) -> list[int]:
    """Keep `length` of more than `length` tokens. `side` is the part that goes."""
    head = {"left": 0, "middle": length // 2, "right": length}[side]
    return ids[:head] + ids[len(ids) - (length - head) :]
