"""Where experience waits between its making and its use."""

from dataclasses import dataclass

from hybridrl.options import Section


@dataclass
class BufferConfig(Section):
    pass
