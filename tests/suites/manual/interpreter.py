"""The `python` that the blocks find: a server that has the imports behind it, and forks for each command.

    interpreter.py SOCKET                  serves, until its input closes
    interpreter.py SOCKET ARGUMENT ...     is one command

Every config is checked as it is written, and then shrunk.
"""

import atexit
import json
import os
import runpy
import socket
import sys
import threading
import traceback


def call(address, arguments):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")
        return int(server.recv(8) or 1)


def serve(address):
    import select

    import transformers

    import hybridrl.config
    import hybridrl.trainer.ppo
    from tests.suites.manual.shrinking import shrunk

    transformers.LlamaForCausalLM, transformers.AutoTokenizer  # noqa: B018
    hybridrl.config.load_config = shrunk(hybridrl.config.load_config)
    with socket.create_server(address, family=socket.AF_UNIX) as server:
        print("ready", flush=True)
        while select.select([server, sys.stdin], [], [])[0] == [server]:
            with server.accept()[0] as client:
                if not (child := os.fork()):
                    os._exit(0) if os.fork() else answer(client)  # Twice, so that nobody has to wait for it.
                os.waitpid(child, 0)


def answer(client):
    for number, descriptor in enumerate(socket.recv_fds(client, 1, 3)[1]):
        os.dup2(descriptor, number)
    arguments, folder, environment = json.loads(client.makefile("rb").readline())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    threading.Thread(target=lambda: client.recv(1) or os._exit(1), daemon=True).start()  # It ends with its caller.
    try:
        interpret(*arguments)
        status = 0
    except SystemExit as end:
        status = end.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    client.sendall(str(status).encode())
    os._exit(0)


def interpret(first, *rest):
    sys.argv = list(rest) if first in ("-m", "-c") else [first, *rest]
    sys.path[0] = os.getcwd() if first in ("-m", "-c") else os.path.dirname(os.path.realpath(first))
    if first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        exec(rest[0], {"__name__": "__main__"})
    else:
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    sys.exit(call(sys.argv[1], sys.argv[2:]) if sys.argv[2:] else serve(sys.argv[1]))
