"""How a fault in the data is reported."""

from hybridrl.errors import HybridRLError


class DataError(HybridRLError):
    """A data file, or a row of one, cannot be used."""


def locate(file: str, number: int) -> str:
    return f"{file}, row {number}"


def file_of(origin: str) -> str:
    return origin.rpartition(", row ")[0]


def column_error(origin: str, column: str, problem: str) -> DataError:
    return DataError(f"{origin}, column {column!r}: {problem}")


def first_line(error: BaseException) -> str:
    """The gist of a library's error, whose later lines are advice that rarely applies."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
