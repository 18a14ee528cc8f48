"""Run the examples on a page of the manual, and compare the real output with the output on the page.

The page's code blocks are read as follows:

- The Python blocks are joined into one test file.
- A Python block whose first line is a comment such as ``# conftest.py`` goes to that file instead. If that is
  a test file, the blocks that follow go there too.
- A Python block that starts with ``# Before`` shows code for another tool, and is ignored.
- An ini or toml block becomes the project's configuration file.
- A text block that starts with ``$ pytest`` shows a command and its output. It may leave out lines, and
  may write ``...`` for the reason on a line of the summary.
"""

import re
import shlex
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
# The configuration file to which a block in each language is written.
CONFIG_FILES = {"ini": "pytest.ini", "toml": "pyproject.toml"}
# The optional packages, each with the text that shows that a page's examples need it.
EXTRAS = {
    "mpi4py": "from mpi4py",
    "torch": "import torch\n",
    "jax": "import jax\n",
    "django": "from django",
    "filelock": "import filelock\n",
}
# Patterns for the parts of the output that vary between runs, each with its replacement.
VARYING = {
    r"[-_=]{3,}": "--",
    r"\d+\.\d+": "0.0",
    r"pid \d+": "pid 0",
    r"\(on [\w.-]+\)": "(on a host)",
    r'File "[^"]*/': 'File "',
    r"\s+": " ",
}


def code_blocks(page):
    """Return the language and the text of each fenced code block on the page."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", (CHECKOUT / page).read_text("utf-8"), re.M | re.S)


def example_files(page):
    """Return the files that the page's code blocks make up, as a dict from file name to text."""
    files = {}
    name = "test_page.py"
    for language, text in code_blocks(page):
        if language in CONFIG_FILES:
            files[CONFIG_FILES[language]] = text
        elif language == "python" and not text.startswith("# Before"):
            name_comment = re.match(r"# (\w+\.py)\n", text)
            if name_comment:
                name = name_comment[1]
            if name in files:
                files[name] += f"\n\n{text}"
            else:
                files[name] = text
            if not name.startswith("test_"):
                name = "test_page.py"
    return files


def extra_needed(files):
    """Return the name of the optional package that the files need, or None."""
    text = "".join(files.values())
    for name, sign in EXTRAS.items():
        if sign in text:
            return name
    return None


def pages(*, extra=None):
    """Return the pages that have tests which need the optional package ``extra``, or by default need none."""
    found = []
    for path in [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]:
        files = example_files(path)
        has_tests = any(name.startswith("test_") for name in files)
        if has_tests and extra_needed(files) == extra:
            found.append(str(path.relative_to(CHECKOUT)))
    return found


def normalise(line):
    """Replace the parts of an output line that vary between runs, such as times and paths."""
    for pattern, text in VARYING.items():
        line = re.sub(pattern, text, line)
    return line.strip()


def failures(lines):
    """Return the ids of the tests that pytest's summary lists as failures or errors."""
    return [line.split()[1] for line in lines if line.startswith(("FAILED ", "ERROR "))]


def check(page, project, *args):
    """Run each pytest command that the page shows, and assert that the page shows its real output.

    If the page shows no command, run its examples once and assert that they pass.
    """
    for name, text in example_files(page).items():
        (project.path / name).write_text(text, "utf-8")
    sessions = []
    for language, text in code_blocks(page):
        if language == "text" and text.startswith("$ "):
            sessions.append(text.splitlines())
    if not sessions:
        sessions = [["$ pytest"]]
    for command, *shown in sessions:
        plugins = ["-pxdist.plugin", "-ppytest_cov.plugin"] if "--cov" in command else []
        shown_args = shlex.split(command)[2:]  # The first two words are "$" and "pytest".
        result = project.run(None, "-rfE", "-Werror", *plugins, *args, *shown_args)
        assert failures(result.outlines) == failures(shown)
        expected_exit_code = 1 if failures(shown) else 0
        assert result.ret == expected_exit_code
        # Each search consumes this iterator up to its match, so the lines must appear in the page's order.
        printed = map(normalise, result.outlines)
        wanted = [line for line in shown if line != "..." and not line.endswith(" - ...")]
        missing = [line for line in wanted if normalise(line) not in printed]
        assert missing == []
