"""From a config to a buffer."""

import os
from pathlib import Path

from hybridrl.buffer.base import Buffer
from hybridrl.buffer.files import FileStore
from hybridrl.buffer.queue import QueueBuffer
from hybridrl.config.buffer import BufferConfig


def open_buffer(config: BufferConfig, folder: str | os.PathLike[str]) -> Buffer:
    """Make the buffer, or join the one that is there. `folder` holds it unless the config names another place.

    A backend that is still `auto` is `sql`.
    """
    config.check()
    if config.backend == "queue":
        return QueueBuffer(config)
    default = Path(folder, "buffer" if config.backend == "file" else "buffer.sqlite")
    path = Path(config.path or default).expanduser().absolute()
    if config.backend == "file":
        return Buffer(config, FileStore(path, config.max_reads))
    from hybridrl.buffer.sql import SqlStore

    return Buffer(config, SqlStore(config.url or path, config.max_reads))
