"""The program that test_server.py tests. On SIGTERM it stops accepting, and says what it has served."""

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
    # HTTPServer would look up the name of its host, which can take a minute.
    with socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Handler) as server:
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=server.shutdown).start())
        print("listening")
        server.serve_forever(poll_interval=0.05)
    with open(os.environ["MP_RESULT_FILE"], "w") as file:
        json.dump(sorted(served), file)
