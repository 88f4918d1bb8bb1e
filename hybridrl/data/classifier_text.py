"""A conversation as a reward model reads it, alike when it is trained and when it scores."""

from typing import Any

from hybridrl.data.chat.template import chat_template
from hybridrl.data.messages import Message


def classifier_tokens(
    tokenizer: Any, prompt: str | list[Message], reply: str | list[Message], pad: int | None, gap: str, **options: Any
) -> list[int]:
    """Without a chat template, `gap` stands between the two. `options` are the tokenizer's."""
    prompt, reply = (
        [{"role": role, "content": part}] if isinstance(part, str) else list(part)
        for role, part in (("user", prompt), ("assistant", reply))
    )
    if templated := bool(tokenizer.chat_template):
        text = chat_template(tokenizer).render([*prompt, *reply])
    else:
        text = gap.join("\n".join(message["content"] for message in part) for part in (prompt, reply))
    ids = tokenizer(text, add_special_tokens=not templated, verbose=False, **options)["input_ids"]
    while len(ids) > 1 and ids[-1] == pad:  # transformers' classifiers read their last token that is no pad.
        ids.pop()
    return list(ids)
