"""Experience buffers: where groups of samples wait between the explorer and the trainer."""

from hybridrl.buffer.backends import open_buffer
from hybridrl.buffer.base import Buffer
from hybridrl.buffer.experience import Experience
from hybridrl.buffer.operators import OPERATORS, Pipeline, register_operator
from hybridrl.buffer.store import StorageError

__all__ = ["OPERATORS", "Buffer", "Experience", "Pipeline", "StorageError", "open_buffer", "register_operator"]
