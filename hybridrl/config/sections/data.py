"""The `data` section."""

from dataclasses import dataclass
from typing import Any

from hybridrl.config.fields import flatten
from hybridrl.errors import ConfigError
from hybridrl.runtime.options import Section, option, section

LAZY_ABOVE = 50_000
LOOP_SOURCE = "loop:"  # Before the name of an agent loop that makes its own tasks.


@dataclass
class CustomDatasetConfig(Section):
    path: str | None = option(None, "A Python file, or a module, with a dataset class that reads the files your way.")
    name: str | None = option(None, "That class.")
    name_args: dict[str, Any] = option({}, "Extra keyword arguments of the class.")


@dataclass
class CurationConfig(Section):
    clean: bool = option(False, "Compose accents, and remove control characters and the space around the text.")
    min_characters: int = option(0, "Drop rows whose question is shorter.", at_least=0)
    max_characters: int | None = option(None, "Drop rows whose question is longer.", at_least=1)
    require_answer: bool = option(False, "Drop rows that have no ground truth.")
    operators: list[Any] = option([], "Data-Juicer's text operators, as in its `process` list.")
    deduplicate: str = option(
        "none", "Keep the first of equal prompts; with `near`, also of similar ones.", choices=("none", "exact", "near")
    )
    similarity: float = option(0.8, "The share of word triples that near duplicates share.", above=0, at_most=1)
    overlap: str = option(
        "none", "What to do with a row that repeats a validation prompt.", choices=("none", "warn", "drop", "error")
    )
    overlap_share: float = option(0.8, "How much of a validation prompt a row must repeat.", above=0, at_most=1)


@dataclass
class CurriculumConfig(Section):
    difficulty: float = option(0.0, "The priority of prompts whose pass rate is near the target.", at_least=0)
    quality: float = option(0.0, "The priority of prompts of high quality.", at_least=0)
    diversity: float = option(0.0, "The priority of prompts whose words differ from the others' taken.", at_least=0)
    candidates: int = option(4, "Prompts that are weighed for each one that is taken.", at_least=1, at_most=64)
    temperature: float = option(0.25, "The noise on priorities, so that no prompt is given up for good.", at_least=0)
    target_pass_rate: float = option(0.5, "The pass rate that is preferred.", at_least=0, at_most=1)
    final_pass_rate: float | None = option(None, "The target moves to this in `ramp_batches`.", at_least=0, at_most=1)
    ramp_batches: int = option(100, "The batches that this takes.", at_least=1)
    pass_score: float = option(0.5, "A response passes if it scores at least this.")
    pass_rate_key: str | None = option(None, "The column with a prompt's pass rate, used until the run measures one.")
    quality_key: str | None = option(None, "The column with a prompt's quality; unset, repetition and garbling count.")

    @property
    def used(self) -> bool:
        return bool(self.difficulty or self.quality or self.diversity)


@dataclass
class DataConfig(Section):
    train_files: list[str] = option(
        [],
        "Training prompts: files, folders, patterns, `sql:TABLE@URL`, `hf:NAME` or `loop:NAME`. Unset, the default "
        "agent loop's own tasks, or else the quick start.",
    )
    val_files: list[str] = option([], "Validation prompts, from the same kinds of source. Unset, nothing is validated.")
    val_sets: dict[str, Any] = option({}, "More validation prompts: a file or a list for each name in the metrics.")
    train_max_samples: int = option(-1, "Use at most this many training rows; -1 uses all.", at_least=-1)
    val_max_samples: int = option(-1, "Use at most this many rows of each validation set; -1 uses all.", at_least=-1)
    custom_cls: CustomDatasetConfig = section(CustomDatasetConfig)
    encoding: str | None = option(None, "The code page of CSV and TSV files that are not Unicode, such as `cp1252`.")
    prompt_key: str = option("prompt", "The column that holds the prompt.")
    answer_key: str | None = option(None, "The column that holds the ground truth; unset, verl's or an obvious one.")
    require_ground_truth: bool = option(True, "Stop if the reward reads `ground_truth` and a file has none.")
    image_key: str = option("images", "The column that holds the images of the prompt's `<image>` placeholders.")
    reward_fn_key: str = option("data_source", "The column passed to the reward function as `data_source`.")
    agent_key: str = option("agent_name", "The column that names a row's agent loop.")
    infer_columns: bool = option(True, "Know columns such as `Question` and `answer` by their names.")
    default_source: str = option("unknown", "The `data_source` of rows that have none.")
    system_prompt: str | None = option(None, "The system message of prompts that have none.")
    reply_prefix: str | None = option(None, "Text that ends each prompt, as the start of the reply.")
    use_chat_template: bool = option(True, "Off, the model gets the prompt's text as it is.")
    skip_bad_rows: bool = option(False, "Leave out a row that cannot be used, instead of stopping.")
    lazy: bool | None = option(
        None, f"Check and tokenise training rows as they are sampled; unset, if there are over {LAZY_ABOVE:,}."
    )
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
    source_weights: dict[str, Any] = option({}, "Each data source's share of a batch, in any unit; unset, its rows'.")
    curation: CurationConfig = section(CurationConfig)
    curriculum: CurriculumConfig = section(CurriculumConfig)

    @property
    def validation(self) -> dict[str | None, list[str]]:
        """The files of each validation set. `val_files` have no name: their rows go by their data source."""
        sets: dict[str | None, list[str]] = {None: self.val_files} if self.val_files else {}
        for name, files in flatten(self.val_sets):  # The loader has split names at their dots.
            sets[name] = files if isinstance(files, list) else [files]
            if not sets[name] or not all(isinstance(file, str) and file for file in sets[name]):
                raise ConfigError(f"data.val_sets.{name} takes a file or a list of files, not {files!r}.")
        return sets

    @property
    def shares(self) -> dict[str, float]:
        """`source_weights`, scaled to a sum of 1."""
        weights = dict(flatten(self.source_weights))
        for name, weight in weights.items():
            if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < float("inf"):
                raise ConfigError(f"data.source_weights.{name} takes a number from 0 up, not {weight!r}.")
        if weights and not any(weights.values()):
            raise ConfigError("data.source_weights are all 0, which leaves nothing to train on.")
        return {name: weight / sum(weights.values()) for name, weight in sorted(weights.items())}
