"""Loading a model's tokenizer, and finding the tokens that end its turn."""

import json
import os
from pathlib import Path
from typing import Any

from hybridrl.data.chat import template as chat
from hybridrl.data.chat.turns import turns_of
from hybridrl.data.errors import first_line
from hybridrl.errors import HybridRLError


def load_tokenizer(path: str, *, trust_remote_code: bool = False, chat_template: str | None = None) -> Any:
    """The tokenizer in a folder or of a model on the Hugging Face hub. `chat_template` replaces its own."""
    location = os.path.expanduser(path)
    if not os.path.isdir(location) and (location.startswith(("/", ".", "~")) or location.count("/") > 1):
        raise HybridRLError(f"Cannot load a tokenizer from {path!r}: there is no such folder.")

    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=trust_remote_code)
        chat_template = _processor_template(location) if chat_template is None else chat_template
    except Exception as error:  # The hub client, transformers and tokenizers share no base class.
        raise HybridRLError(f"Cannot load a tokenizer from {path!r}: {first_line(error)}") from error
    # Given only a config.json, transformers builds a tokenizer with no vocabulary and says nothing.
    if set(tokenizer.encode("a 1", add_special_tokens=False)) <= set(tokenizer.all_special_ids):
        raise HybridRLError(f"Cannot load a tokenizer from {path!r}: its vocabulary files are missing.")
    if chat_template is not None:
        tokenizer.chat_template = chat_template
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _processor_template(location: str) -> str | None:
    """A vision-language model may keep the template that shows images apart from its tokenizer's."""
    from transformers import PreTrainedConfig
    from transformers.utils import cached_file

    lenient = {
        f"_raise_exceptions_for_{kind}": False for kind in ("missing_entries", "connection_errors", "gated_repo")
    }
    file = cached_file(location, "chat_template.json", **lenient)
    if not file or "vision_config" not in PreTrainedConfig.get_config_dict(location)[0]:
        return None
    return json.loads(Path(file).read_bytes())["chat_template"]


def stop_token_ids(tokenizer: Any, model_path: str, *, trust_remote_code: bool = False) -> list[int]:
    """Every token that any of the model's files says ends a response. The files often disagree."""
    from transformers import AutoConfig
    from transformers.utils import cached_file

    location = os.path.expanduser(model_path)
    try:
        config = AutoConfig.from_pretrained(location, trust_remote_code=trust_remote_code)
        # Read as plain JSON: GenerationConfig would object to sampling settings that a run never uses.
        file = cached_file(location, "generation_config.json", _raise_exceptions_for_missing_entries=False)
        generation = json.loads(Path(file).read_bytes()) if file else {}
    except Exception as error:
        raise HybridRLError(f"Cannot read the configuration of {model_path!r}: {first_line(error)}") from error
    claims = [
        tokenizer.eos_token_id,
        getattr(config, "eos_token_id", None),
        getattr(config.get_text_config(), "eos_token_id", None),
        generation.get("eos_token_id"),
        [tokenizer.get_added_vocab().get(token) for token in turns_of(chat.chat_template(tokenizer)).stop_tokens],
    ]
    ids = {token for claim in claims for token in (claim if isinstance(claim, list | tuple) else [claim])}
    return sorted(token for token in tokenizer.get_vocab().values() if token in ids)
