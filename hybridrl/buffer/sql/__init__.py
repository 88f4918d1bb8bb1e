"""The buffer in SQLite or PostgreSQL. Importing it needs SQLAlchemy."""

from hybridrl.buffer.sql.store import SqlStore

__all__ = ["SqlStore"]
