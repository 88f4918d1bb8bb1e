"""The program that a tracker's process runs. It answers each call with its result, or its error."""

import contextlib
import json
import math
import os
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any

from hybridrl.trainer.tracking.clients import CLIENTS, RunInfo


def main(name: str, descriptor: int, timeout: float) -> None:
    os.set_inheritable(descriptor, False)
    # If the driver dies during a call that hangs, only this alarm ends the process.
    patience = math.ceil(timeout) + 5
    client: Any = None
    with Connection(descriptor) as driver, contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, *arguments = json.loads(driver.recv_bytes())
            signal.alarm(patience)
            try:
                if method == "open":
                    client = CLIENTS[name](RunInfo(**arguments[0]), arguments[1])
                else:
                    getattr(client, method)(*arguments)
                answer = {"location": client.location}
            except Exception as error:
                answer = {"error": f"{type(error).__name__}: {error}"}
            driver.send_bytes(json.dumps(answer).encode())
            if method == "finish":
                return
            signal.alarm(0)
    if client:  # The driver was killed. What it had sent is still delivered.
        signal.alarm(patience)
        client.finish("failed")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
