"""The `data` section."""

from dataclasses import dataclass
from typing import Any

from hybridrl.errors import ConfigError
from hybridrl.options import Section, option


@dataclass
class DataConfig(Section):
    train_files: list[str] = option([], "Training prompts: parquet or JSON Lines files. Unset, the quick start runs.")
    val_files: list[str] = option([], "Validation prompts, in the same formats. Unset, nothing is validated.")
    val_sets: dict[str, Any] = option({}, "More validation prompts: a file or a list for each name in the metrics.")
    train_max_samples: int = option(-1, "Use at most this many training rows; -1 uses all.", at_least=-1)
    val_max_samples: int = option(-1, "Use at most this many validation rows; -1 uses all.", at_least=-1)
    prompt_key: str = option("prompt", "The column that holds the prompt.")
    image_key: str = option("images", "The column that holds the images of the prompt's `<image>` placeholders.")
    reward_fn_key: str = option("data_source", "The column passed to the reward function as `data_source`.")
    agent_key: str = option("agent_name", "The column that names a row's agent loop.")
    max_prompt_length: int = option(512, "Most tokens in a prompt, chat template included.", at_least=1)
    max_response_length: int = option(512, "Most tokens in a response.", at_least=1)
    train_batch_size: int = option(1024, "Prompts in one step.", at_least=1)
    gen_batch_size: int | None = option(
        None, "Prompts generated at a time under a sampling strategy; unset, `train_batch_size`.", at_least=1
    )
    val_batch_size: int | None = option(None, "Validation prompts generated at a time; unset, all.", at_least=1)
    shuffle: bool = option(True, "Visit the training prompts in a new order each epoch.")
    seed: int | None = option(None, "Seed of the data order; unset, `trainer.seed`.", at_least=0)
    filter_overlong_prompts: bool = option(False, "Drop prompts longer than `max_prompt_length`.")
    truncation: str = option(
        "error", "Which part of an overlong prompt is cut.", choices=("error", "left", "right", "middle")
    )
    apply_chat_template_kwargs: dict[str, Any] = option({}, "Arguments of the chat template: `enable_thinking`, say.")
    mm_processor_kwargs: dict[str, Any] = option({}, "Settings of the model's image processor: `max_pixels`, say.")

    @property
    def validation(self) -> dict[str | None, list[str]]:
        """The files of each validation set. `val_files` have no name: their rows go by their data source."""
        sets: dict[str | None, list[str]] = {None: self.val_files} if self.val_files else {}
        for name, files in self.val_sets.items():
            sets[name] = files if isinstance(files, list) else [files]
            if not sets[name] or not all(isinstance(file, str) for file in sets[name]):
                problem = "takes a file or a list of files, and its name may hold no dot"
                raise ConfigError(f"data.val_sets.{name} {problem}, not {files!r}.")
        return sets
