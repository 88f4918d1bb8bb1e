"""A turn's reasoning, which a message holds either in a field of its own or between tags at the start of its text."""

import re

from hybridrl.data.messages import REASONING, Message

# What is written before and after a thought, by the tag that ends it.
FRAMES = {"</think>": ("<think>\n", "\n</think>\n\n"), "<channel|>": ("<|channel>thought\n", "\n<channel|>")}
# What a generation prompt may end in, so that the reply begins inside a thought or after an empty one.
PREFILL = re.compile(r"(?:</?think>|<\|channel>thought|<channel\|>)(?:\s|</think>|<channel\|>)*\Z")
EMPTY_THOUGHT = re.compile(r"\A\s*(?:<think>|<\|channel>thought)?\s*(?:</think>|<channel\|>)\s*")


def split_thought(message: Message) -> tuple[str, str]:
    """Its reasoning, and its text without that."""
    text = message["content"]
    if thought := message.get(REASONING):
        return thought, text
    for end, (before, _) in FRAMES.items():
        thought, found, rest = text.partition(end)
        thought = thought.strip().removeprefix(before.strip())
        if found and before.strip() not in thought:  # The opening tag may have been the prompt's.
            return thought.strip(), rest.lstrip()
    return "", text


def without_thought(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != REASONING} | {"content": split_thought(message)[1]}


def framed(message: Message, frame: tuple[str, str]) -> str:
    """The thought between its tags: spelled as in the message's text, if it stands there."""
    thought, text = split_thought(message)
    if REASONING not in message and message["content"].startswith(frame[0].strip()):
        return str(message["content"].removesuffix(text))
    return frame[0] + thought + frame[1]
