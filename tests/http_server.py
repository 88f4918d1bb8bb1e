"""A small HTTP server on loopback, for clients to be tested against."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(answer):
    """`answer(body, headers)` gives a status, a body and perhaps headers. Yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, body, *headers = answer(
                json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.headers
            )
            self.send_response(status)
            for name, value in dict(*headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
