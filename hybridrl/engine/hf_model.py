"""Making Hugging Face models the way that every role needs them."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.initialization import no_init_weights
from transformers.modeling_layers import GenericForSequenceClassification

from hybridrl.config.model import ModelConfig
from hybridrl.engine.base import Head
from hybridrl.errors import ConfigError, HybridRLError, did_you_mean


def load_model_config(model: ModelConfig) -> Any:
    """The model's config with the user's overrides, and without dropout, which would make old and new policy differ."""
    try:
        config = AutoConfig.from_pretrained(model.path, trust_remote_code=model.trust_remote_code)
    except (OSError, ValueError) as error:
        raise HybridRLError(f"Cannot read the model {model.path!r}: {str(error).splitlines()[0]}") from None
    for key, value in model.override_config.items():
        if not hasattr(config, key):
            raise ConfigError(f"override_config: {model.path} has no {key!r}.{did_you_mean(key, config.to_dict())}")
        setattr(config, key, value)
    for part in (config, config.get_text_config()):
        for key, value in vars(part).items():
            if isinstance(value, float) and key.endswith(
                ("dropout", "pdrop", "dropout_prob", "layerdrop", "jitter_noise")
            ):
                setattr(part, key, 0.0)
    return config


def plain_attention(config: Any) -> str | None:
    """The model's own attention: transformers' default, unless that would lose a soft cap."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def load_model(model: ModelConfig, dtype: torch.dtype, head: Head = "tokens") -> Any:
    """A language model, a sequence classifier, or a model with a value head, which starts at 0 if the files lack it."""
    config = load_model_config(model)
    if head == "values":
        config.num_labels = 1
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Its report of missing weights is ours to judge, below.
    try:
        loaded, report = _model_class(config, head).from_pretrained(
            model.path,
            config=config,
            dtype=dtype,
            attn_implementation=plain_attention(config),
            trust_remote_code=model.trust_remote_code,
            output_loading_info=True,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    missing = set(report["missing_keys"])
    if head == "values" and "score.weight" in missing:
        nn.init.zeros_(loaded.score.weight)
        missing.remove("score.weight")
    if missing:
        kind = type(loaded).__name__
        raise HybridRLError(
            f"{model.path} is not a whole {kind}: it lacks {len(missing)} weights, such as {min(missing)}."
        )
    for module in loaded.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return loaded


def _model_class(config: Any, head: Head) -> Any:
    if head == "tokens":
        return AutoModelForCausalLM
    if head == "score" or type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return AutoModelForSequenceClassification
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise HybridRLError(f"Cannot put a value head on a {config.model_type} model: transformers does not have it.")
    # Transformers builds its own classifiers from the same two bases.
    family = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__bases__[0]
    name = family.__name__.replace("PreTrainedModel", "ForSequenceClassification")
    members = {"base_model_prefix": family.base_model_prefix, "__module__": family.__module__}
    return type(name, (GenericForSequenceClassification, family), members)


def empty_model(model: ModelConfig, dtype: torch.dtype, device: torch.device) -> Any:
    """The architecture alone, for weights that will be streamed in."""
    config = load_model_config(model)
    with no_init_weights(), device:
        built = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=plain_attention(config), trust_remote_code=model.trust_remote_code
        )
    built.tie_weights()
    return built.eval().requires_grad_(False)


def recompute_layers(model: Any) -> None:
    # The method's name depends on the version of transformers.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()


def distinct_weights(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters and saved buffers; a tied one comes once, under its first name."""
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor
