"""The script that a launcher runs for each rank. Its arguments are the relay's address and port.

It is a file, and not code on the command line, so that the command has nothing for a remote shell to
interpret.
"""

import os
import sys

if __name__ == "__main__":
    del sys.path[0]  # This is the script's folder, whose modules must not hide standard ones.
    # Add the folder that holds the package. An agent runs with -S, and so without site-packages.
    sys.path.append(os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)))
    try:
        agent = __import__("pytest_mpharness._agent", fromlist=["main"])
    except Exception:
        import platform

        problem = f"Python {platform.python_version()} cannot load the agent"
        print(f"mpharness: on {platform.node()}, {problem}:", file=sys.stderr)
        raise
    agent.main(sys.argv[1], int(sys.argv[2]))
