"""The HTTP server that test_server.py tests. Its only argument is the port.

On SIGTERM it stops accepting connections, and writes the paths that it has served to ``MP_RESULT_FILE``. The
harness reads that file as the command's result.
"""

import http.server
import json
import os
import signal
import socketserver
import sys
import threading

served = []


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        served.append(self.path)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"hello {self.path}".encode())


if __name__ == "__main__":
    # This is a plain TCP server because HTTPServer looks up its host's name, which can take a minute.
    with socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Handler) as server:
        # shutdown() waits for serve_forever() to return, so it must run in another thread.
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=server.shutdown).start())
        print("listening")  # The test waits for this line before it starts the clients.
        server.serve_forever(poll_interval=0.05)
    with open(os.environ["MP_RESULT_FILE"], "w") as file:
        json.dump(sorted(served), file)
