"""A program as a rank: how it is started, and the files through which it reports."""

from __future__ import annotations

import contextlib
import errno
import json
from collections.abc import Mapping
from io import FileIO

from .. import _system as system
from .._model.outcomes import RankRecord
from .._system import affinity, private_fds, process_tags
from .._system.children import Child, ChildFiles
from .._util import unpatched
from .._util.records import light_dataclass
from .._util.unpatched import os
from . import watchdog
from .rank_environment import RankEnvironment

# The arguments follow as "$@", so the shell never reads them, and in a function the prelude cannot change
# them. Its stdin is the pipe on which it says how far it has come: a plain shell names no descriptor above 9.
_SCRIPT = """exec 9>&0 </dev/null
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

_HINTS = {
    errno.ENOENT: "there is no such program, or no interpreter for it",
    errno.EACCES: "it is not executable. Use chmod +x, or put its interpreter before it",
    errno.ENOEXEC: "it is not a program. Give it a #! line, or put its interpreter before it",
}


@light_dataclass
class Command:
    argv: tuple[str, ...]
    prelude: str | None = None


def start(
    command: Command,
    own: RankEnvironment,
    variables: Mapping[str, str],
    cpus: frozenset[int] | None,
    child_files: ChildFiles,
) -> Child:
    def prepare() -> None:
        """Before the program can have children."""
        process_tags.tag_process(0, own.tag)
        affinity.pin(cpus)
        for number in system.signals.TO_RESET:
            system.signals.set_handler(number, system.signals.DEFAULT)
        system.signals.unblock_all()

    argv, program = list(command.argv), _find(command.argv[0], own)
    if command.prelude is not None:
        argv = [system.processes.shell(), "-c", _SCRIPT.format(prelude=command.prelude), "prelude", *argv]
    try:
        with system.signals.blocked(system.signals.ALL), private_fds.handing_over(*child_files):
            pid = system.processes.start(
                argv,
                executable=program if command.prelude is None else None,
                stdin=unpatched.subprocess.DEVNULL if command.prelude is None else child_files.stacks,
                stdout=child_files.stdout,
                stderr=child_files.stderr,
                env={**own.environ, **variables},
                cwd=own.cwd,
                prepare=prepare,
            )
    except OSError as error:
        if error.errno not in _HINTS or error.filename == own.cwd:
            raise
        place = own.cwd if os.sep in program else f"PATH and {own.cwd}"
        looked = f" (looked in {place})" if error.errno == errno.ENOENT and not os.path.isabs(program) else ""
        raise OSError(f"{command.argv[0]!r}: {_HINTS[error.errno]}{looked}") from None
    return Child(pid)


def _find(program: str, own: RankEnvironment) -> str:
    """A bare name is looked for on the PATH, and then in the working directory."""
    if os.sep in program or unpatched.shutil.which(program, path=own.environ.get("PATH", os.defpath)):
        return program
    return os.path.join(os.curdir, program) if os.path.isfile(os.path.join(own.cwd, program)) else program


class Files:
    """In a folder of their own, so that a command can write one under another name and rename it."""

    def __init__(self, name: str) -> None:
        self._folder = watchdog.current.make_folder(name)
        self.variables = {
            "MP_RESULT_FILE": os.path.join(self._folder, "result.json"),
            "MP_ERROR_FILE": os.path.join(self._folder, "error.json"),
        }

    def read(self, record: RankRecord) -> None:
        """Of a rank that has ended."""
        for variable, path in self.variables.items():
            try:
                with FileIO(path) as file:
                    written_at = os.fstat(file.fileno()).st_mtime
                    content = json.loads(file.read())
                if variable == "MP_RESULT_FILE":
                    record.value = content
                elif isinstance(content, dict) and "message" in content:
                    record.written_error = content
                    record.written_at = system.now() - (system.wall_clock() - written_at)
                else:
                    record.bad_file = f'its {variable} holds no JSON object with a "message"'
            except FileNotFoundError:
                pass
            except (OSError, ValueError, RecursionError) as error:
                record.bad_file = f"its {variable} holds no valid JSON ({error})"

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            unpatched.shutil.rmtree(self._folder)
