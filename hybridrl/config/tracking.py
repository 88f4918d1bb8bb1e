"""The keys of `trainer` that say where a run's progress is shown."""

from dataclasses import dataclass

from hybridrl.options import Section, option


@dataclass
class TrackingConfig(Section):
    project_name: str = option("hybridrl", "Part of the run folder's default name.")
    experiment_name: str = option("run", "Part of the run folder's default name.")
    log_val_generations: int = option(3, "Responses shown after each validation.", at_least=0)
