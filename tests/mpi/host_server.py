"""A stand-in for sshd and ssh, which runs shell commands on a host that is a set of namespaces.

``serve PATH`` runs as pid 1 in the host's pid namespace, and listens on a Unix socket. ``run FOLDER HOST
COMMAND...`` has that server run a command with the caller's standard streams. As with ssh, the command does
not descend from its caller, does not get the caller's environment, and is not killed when the caller dies.
"""

import os
import signal
import socket
import subprocess
import sys
import threading


def serve(path):
    def run_command(connection):
        command, fds, _, _ = socket.recv_fds(connection, 1 << 16, 3)
        process = subprocess.Popen(command, shell=True, stdin=fds[0], stdout=fds[1], stderr=fds[2])
        for fd in fds:
            os.close(fd)
        with connection:
            connection.send(bytes([process.wait() & 0xFF]))

    signal.signal(signal.SIGPIPE, lambda *_: None)
    server = socket.socket(socket.AF_UNIX)
    server.bind(path)
    server.listen()
    print("ready", flush=True)
    while True:
        threading.Thread(target=run_command, args=server.accept()[:1]).start()


def run(folder, *arguments):
    host, *words = [argument for argument in arguments if argument != "-x"]  # mpiexec passes ssh this flag.
    client = socket.socket(socket.AF_UNIX)
    client.connect(os.path.join(folder, host))
    socket.send_fds(client, [os.fsencode(" ".join(words))], [0, 1, 2])
    sys.exit(client.recv(1)[0])


if __name__ == "__main__":
    {"serve": serve, "run": run}[sys.argv[1]](*sys.argv[2:])
