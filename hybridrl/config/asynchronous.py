"""The keys of `trainer` that let generation and training overlap."""

from dataclasses import dataclass

from hybridrl.options import Section


@dataclass
class AsynchronyConfig(Section):
    pass
