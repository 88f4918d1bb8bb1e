"""Which tokens a loss reads, under the strategies `sft`, `rlhf` and `generic`."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybridrl.data.chat.template import chat_template
from hybridrl.data.chat.thoughts import split_thought
from hybridrl.data.messages import Message, to_chat
from hybridrl.data.supervised.spans import rendered

STRATEGIES = ("sft", "rlhf", "generic")


class MaskedTokens(NamedTuple):
    """Each is `(batch, time)`, padded on the right. The masks are boolean."""

    input_ids: Tensor
    attention_mask: Tensor
    loss_mask: Tensor


def _checked(strategy: str) -> str:
    if strategy.lower() not in STRATEGIES:
        raise ValueError(f"Unknown masking strategy {strategy!r}. Choices: {', '.join(STRATEGIES)}.")
    return strategy.lower()


def token_loss_mask(
    strategy: str,
    attention_mask: Tensor,
    *,
    prompt_lengths: Tensor | Sequence[int] | None = None,
    assistant_mask: Tensor | None = None,
) -> Tensor:
    """The tokens that a loss reads, as a boolean `(rows, time)` tensor like `attention_mask` and `assistant_mask`.

    `strategy` is `sft`, `rlhf` or `generic`. `prompt_lengths`, `(rows,)`, count real tokens, so the padding may be on
    either side.
    """
    strategy, attended = _checked(strategy), attention_mask.bool()
    if strategy == "generic":
        return attended
    if strategy == "sft":
        if prompt_lengths is None:
            raise ValueError("On tokens, the strategy `sft` needs prompt_lengths, to leave the prompt out.")
        return attended & (attended.cumsum(-1) > torch.as_tensor(prompt_lengths, device=attended.device)[:, None])
    if assistant_mask is None:
        raise ValueError(
            "On tokens, the strategy `rlhf` cannot tell which are the assistant's. Either pass assistant_mask, or give "
            "the chat history to history_loss_mask, which finds them with the chat template."
        )
    if assistant_mask.shape != attended.shape:
        raise ValueError(f"assistant_mask is {tuple(assistant_mask.shape)}, not {tuple(attended.shape)}.")
    return attended & assistant_mask.bool()


def history_loss_mask(
    strategy: str, histories: Sequence[Sequence[Message]], tokenizer: Any, **template_kwargs: Any
) -> MaskedTokens:
    """Under `sft` and `rlhf`, what the assistant wrote, with the token that ends each of its turns."""
    strategy = _checked(strategy)
    rows = [assistant_tokens(to_chat(history), tokenizer, template_kwargs) for history in histories]
    shape = len(rows), max((len(ids) for ids, _ in rows), default=0)
    padded, attended = torch.full(shape, tokenizer.pad_token_id or 0), torch.zeros(shape, dtype=torch.bool)
    assistant = attended.clone()
    for i, (ids, mask) in enumerate(rows):
        padded[i, : len(ids)], attended[i, : len(ids)], assistant[i, : len(ids)] = (
            torch.tensor(ids),
            True,
            torch.tensor(mask),
        )
    return MaskedTokens(padded, attended, attended if strategy == "generic" else assistant)


def assistant_tokens(
    history: list[Message], tokenizer: Any, kwargs: Mapping[str, Any], first: int = 0, images: bool = False
) -> tuple[list[int], list[bool]]:
    """The chat's tokens, and which the assistant wrote from message `first` on. `kwargs` are the template's."""
    template = chat_template(tokenizer, kwargs)
    more = {name: kwargs[name] for name in ("tools", "documents") if kwargs.get(name)}
    chat = rendered(template, history, first, images, **more)
    encoded = tokenizer(chat.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, (starts, ends) = encoded["input_ids"], np.array(encoded["offset_mapping"]).reshape(-1, 2).T

    def within(spans: Iterable[tuple[int, int]]) -> np.ndarray:
        return functools.reduce(operator.or_, ((starts < b) & (ends > a) for a, b in spans), np.zeros(len(ids), bool))

    mask = within(chat.trained)
    if chat.as_rendered and chat.trained and "endgeneration" in template.source:
        options = {**kwargs, "return_dict": True, "return_assistant_tokens_mask": True}
        marked = np.array(tokenizer.apply_chat_template(template.shown(history, images), **options)["assistant_masks"])
        # The template's own marks count, but not beyond the turns, and not if they miss the end of one, or a thought.
        marked = marked.astype(bool) & within(chat.reach)
        thinks = any(split_thought(message)[0] for message in history[first:] if message["role"] == "assistant")
        if marked[mask if thinks else within((end - 1, end) for _, end in chat.trained)].all():
            mask = marked
    return ids, mask.tolist()
