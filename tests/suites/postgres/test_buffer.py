import contextlib
import functools
import select
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import sqlalchemy

from hybridrl.buffer import StorageError, open_buffer
from hybridrl.config.buffer import BufferConfig
from tests.buffer import contract
from tests.buffer.samples import keys, many


class TestPostgres(contract.SqlContract):
    @pytest.fixture
    def place(self, postgres):
        return functools.cache(lambda name: {"url": postgres.new_database()})

    @pytest.fixture
    def engine(self, place):
        yield (engine := sqlalchemy.create_engine(place("one")["url"].replace("://", "+psycopg://")))
        engine.dispose()


def joined(url, **settings):
    return open_buffer(BufferConfig(url=url, **settings), "unused")


def test_restarts_under_two_writers_and_a_reader_lose_and_repeat_nothing(postgres, caplog):
    url, got, restarted = postgres.new_database(), [], threading.Event()

    def write(name):
        with joined(url, capacity=6) as buffer:
            written = []
            while not restarted.is_set():
                written += [f"{name}{len(written)}", f"{name}{len(written) + 1}"]
                assert buffer.write(many(*written[-2:]), {name: len(written)}, timeout=60)
            return written

    def read():
        with joined(url) as buffer:
            while not all(writer.done() for writer in writers) or buffer.depth():
                got.extend(keys(buffer.read(2, len(got) + 1, timeout=0.1)))
            return buffer.notes()

    with ThreadPoolExecutor() as threads:
        writers = [threads.submit(write, name) for name in "ab"]
        reader = threads.submit(read)
        try:
            for crash in (True, False, True, None):
                wanted = len(got) + 10
                while len(got) < wanted:
                    assert not reader.done(), reader.exception()
                    time.sleep(0.01)
                if crash is not None:
                    postgres.restart(crash)
        finally:
            restarted.set()
        a, b = (writer.result() for writer in writers)
        assert reader.result() == {"a": len(a), "b": len(b)}
    assert sorted(got, key=lambda key: key[0]) == a + b
    assert "Retrying" in caplog.text and postgres.password not in caplog.text


@contextlib.contextmanager
def relay(port, cuts):
    """A port that leads to `port`. While `cuts` is not empty, a COMMIT takes one and gets through, but no answer."""
    done = threading.Event()

    def carry(client):
        with client, socket.create_connection(("127.0.0.1", port)) as server:
            while data := (ready := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                (server if ready is client else client).sendall(data)
                if ready is client and b"COMMIT\0" in data and cuts and cuts.pop(0):
                    return

    def accept():
        while not done.is_set():
            if select.select([listener], [], [], 0.05)[0]:
                threading.Thread(target=carry, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (acceptor := threading.Thread(target=accept)).start()
        try:
            yield listener.getsockname()[1]
        finally:
            done.set()
            acceptor.join()


def test_a_connection_that_breaks_during_the_commit(postgres, caplog):
    url, cuts = postgres.new_database(), []
    with (
        relay(postgres.port, cuts) as port,
        joined(url.replace(f":{postgres.port}/", f":{port}/"), capacity=1) as buffer,
    ):
        cuts += [False, True]  # The first commit only ends the look for room.
        assert buffer.write(many("a", "b", "c")) and not cuts
        cuts += [True]
        assert [(e.key, e.reads) for e in buffer.read(1, 1)] == [("a", 1)] and not cuts
        assert keys(buffer.read(3, 2, partial=True)) == ["b", "c"]
    assert caplog.text.count("Retrying") == 2


def test_a_database_that_stays_away_is_named_without_its_password(postgres):
    with joined(postgres.new_database(), retry_timeout=0.3) as buffer:
        postgres.stop()
        try:
            with pytest.raises(StorageError, match=rf"127.0.0.1:{postgres.port}.*retry_timeout=0.3") as caught:
                buffer.depth()
        finally:
            postgres.start()
        assert postgres.password not in "".join(traceback.format_exception(caught.value))
        assert buffer.depth() == 0


def test_a_wrong_password_or_name_fails_at_once(postgres, caplog):
    for url, message in [
        (postgres.url().replace(postgres.password, "hunter2"), "authentication failed"),
        (postgres.url("missing"), '"missing" does not exist'),
    ]:
        with pytest.raises(StorageError, match=message) as caught:
            joined(url, retry_timeout=1)
        shown = "".join(traceback.format_exception(caught.value))
        assert "hunter2" not in shown and postgres.password not in shown and "Retrying" not in caplog.text


def test_each_schema_holds_a_buffer_of_its_own(postgres):
    with psycopg.connect(url := postgres.new_database()) as connection:
        connection.execute("CREATE SCHEMA one; CREATE SCHEMA two")
    with joined(f"{url}?options=-csearch_path%3Done") as one, joined(f"{url}?options=-csearch_path%3Dtwo") as two:
        one.write(many("a"))
        assert (one.depth(), two.depth()) == (1, 0)
