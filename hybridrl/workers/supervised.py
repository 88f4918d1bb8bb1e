"""A model that learns from examples, with no rollout beside it."""

from dataclasses import replace
from typing import Any

from hybridrl.config import Config
from hybridrl.config.plan import update_limit
from hybridrl.engine.base import Head
from hybridrl.engine.hf.model import load_model_config
from hybridrl.workers.base import ModelWorker, layout_of, tokenizer_of, vision_options


def with_pad_token(model: Any, tokenizer: Any) -> Any:
    """Without one, transformers' classifiers refuse a padded batch."""
    if getattr(load_model_config(model), "pad_token_id", "absent") is not None:
        return model
    return replace(model, override_config=model.override_config | {"pad_token_id": tokenizer.pad_token_id})


class SupervisedWorker(ModelWorker):
    """Its softmax is over every row of the output layer, as that of whatever will run the saved model."""

    def __init__(self, config: Config, head: Head = "tokens") -> None:
        model, actor = config.actor_rollout_ref.model, config.actor_rollout_ref.actor
        self.tokenizer = tokenizer_of(model)
        model = model if head == "tokens" else with_pad_token(model, self.tokenizer)
        layout, limit = layout_of(actor, actor.strategy), update_limit(config, actor, config.trainer.device)
        super().__init__(config, model, layout, actor.optim, limit, head=head, **vision_options(config, actor))
        if config.actor_rollout_ref.ref.sync_interval:
            self.engine.keep_average()

    supervised_update = ModelWorker.update
