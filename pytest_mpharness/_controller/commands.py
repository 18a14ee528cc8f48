"""Starts a command, which is a rank that runs an external program, and reads the files that it writes.

A command has no channel to the controller. The controller knows only its exit code, its output, and the two
JSON files that the command may write.

Runs in the controller.
"""

from __future__ import annotations

import contextlib
import errno
import json
from collections.abc import Mapping
from io import FileIO

from .. import _system as system
from .._model.outcomes import RankRecord
from .._system import affinity, children, private_fds, process_tags
from .._system.children import Child, ChildFiles
from .._util import unpatched
from .._util.records import light_dataclass
from .._util.unpatched import os
from . import watchdog
from .rank_environment import RankEnvironment

# This shell script runs a command's prelude, and then replaces itself with the program.
#
# The program's arguments are passed as "$@", so the shell never interprets them. The prelude runs inside a
# function, so it cannot change them either.
#
# The script reports its progress on a pipe that `RankHandle.read_stacks` reads. It writes "." just before it
# runs the program, or "?" and the program's name if there is no such program. The pipe is passed as stdin and
# then moved to descriptor 9, because a plain POSIX shell cannot refer to a descriptor above 9.
_PRELUDE_SCRIPT = """exec 9>&0 </dev/null
mp_prelude() {{ :
{prelude}
}}
mp_prelude 9>&- || exit
{{ set +x; }} 2>/dev/null
if ! command -v -- "$1" >/dev/null; then
    [ -x "./$1" ] || {{ printf '?%s' "$1" >&9; exit 127; }}
    mp_program=./$1; shift; set -- "$mp_program" "$@"
fi
printf . >&9
exec "$@" 9>&-
"""

# These texts explain why a program could not be started.
_HINTS_BY_ERRNO = {
    errno.ENOENT: "there is no such program, or no interpreter for it",
    errno.EACCES: "it is not executable. Use chmod +x, or put its interpreter before it",
    errno.ENOEXEC: "it is not a program. Give it a #! line, or put its interpreter before it",
}


@light_dataclass
class Command:
    """A program with its arguments, and the shell code to run before it."""

    argv: tuple[str, ...]
    prelude: str | None = None


def start(
    command: Command,
    rank_env: RankEnvironment,
    variables: Mapping[str, str],
    cpus: frozenset[int] | None,
    child_files: ChildFiles,
) -> Child:
    """Start the command's process. Raises OSError, with advice if the program cannot be run.

    ``variables`` are added to the environment in ``rank_env``.
    """

    def prepare() -> None:
        """Set up the new process before ``exec``, so that this is done before the program has children."""
        process_tags.tag_process(0, rank_env.tag)
        affinity.pin(cpus)
        children.reset_signals()

    argv = list(command.argv)
    program = _find_program(command.argv[0], rank_env)
    if command.prelude is not None:
        argv = [
            system.processes.shell(),
            "-c",
            _PRELUDE_SCRIPT.format(prelude=command.prelude),
            "prelude",
            *argv,
        ]
    try:
        with system.signals.blocked(system.signals.ALL), private_fds.handing_over(*child_files):
            pid = system.processes.start(
                argv,
                executable=program if command.prelude is None else None,
                stdin=unpatched.subprocess.DEVNULL if command.prelude is None else child_files.stacks,
                stdout=child_files.stdout,
                stderr=child_files.stderr,
                env={**rank_env.environ, **variables},
                cwd=rank_env.cwd,
                prepare=prepare,
            )
    except OSError as error:
        if error.errno not in _HINTS_BY_ERRNO or error.filename == rank_env.cwd:
            raise
        message = f"{command.argv[0]!r}: {_HINTS_BY_ERRNO[error.errno]}"
        if error.errno == errno.ENOENT and not os.path.isabs(program):
            searched = rank_env.cwd if os.sep in program else f"PATH and {rank_env.cwd}"
            message += f" (looked in {searched})"
        raise OSError(message) from None
    return Child(pid)


def _find_program(program: str, rank_env: RankEnvironment) -> str:
    """Return the path to execute. A bare name is looked up on the PATH, and then in the working directory."""
    if os.sep in program or unpatched.shutil.which(program, path=rank_env.environ.get("PATH", os.defpath)):
        return program
    if os.path.isfile(os.path.join(rank_env.cwd, program)):
        return os.path.join(os.curdir, program)
    return program


class ResultFiles:
    """The paths at which one command may write its result and its error.

    They are in a folder of their own, so that the command can write a file under another name and then rename
    it.
    """

    def __init__(self, name: str) -> None:
        self._folder = watchdog.current.make_folder(name)
        self.variables = {
            "MP_RESULT_FILE": os.path.join(self._folder, "result.json"),
            "MP_ERROR_FILE": os.path.join(self._folder, "error.json"),
        }

    def read(self, record: RankRecord) -> None:
        """Copy the contents of the files into the record. Call this after the command has ended."""
        for variable, path in self.variables.items():
            try:
                with FileIO(path) as file:
                    written_at = os.fstat(file.fileno()).st_mtime
                    content = json.loads(file.read())
                if variable == "MP_RESULT_FILE":
                    record.value = content
                elif isinstance(content, dict) and "message" in content:
                    record.written_error = content
                    # Convert the file's wall-clock time to the monotonic clock that orders failures.
                    record.written_at = system.now() - (system.wall_clock() - written_at)
                else:
                    record.file_problem = f'its {variable} holds no JSON object with a "message"'
            except FileNotFoundError:
                pass
            except (OSError, ValueError, RecursionError) as error:
                record.file_problem = f"its {variable} holds no valid JSON ({error})"

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            unpatched.shutil.rmtree(self._folder)
