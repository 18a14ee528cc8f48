"""Runs the examples of a page, and compares the output that it shows.

The Python blocks of a page make up one file. A comment in a block's first line may begin another file, or
say "Before" for code of another tool. A text block that begins with "$ pytest" is that command's output,
in which lines may be left out.
"""

import re
import shlex
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
SETTINGS = {"ini": "pytest.ini", "toml": "pyproject.toml"}
EXTRAS = {"torch": "import torch\n", "django": "from django"}  # and the text that shows a page needs it
VARYING = {
    r"[-_=]{3,}": "--",
    r"\d+\.\d+": "0.0",
    r'File "[^"]*/': 'File "',
    r"\s+": " ",
}


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", (CHECKOUT / page).read_text("utf-8"), re.M | re.S)


def files(page):
    found, name = {}, "test_page.py"
    for language, text in blocks(page):
        if language in SETTINGS:
            found[SETTINGS[language]] = text
        elif language == "python" and not text.startswith("# Before"):
            name = named[1] if (named := re.match(r"# (\w+\.py)\n", text)) else name
            found[name] = f"{found[name]}\n\n{text}" if name in found else text
            name = name if name.startswith("test_") else "test_page.py"
    return found


def extra_needed(files):
    text = "".join(files.values())
    return next((name for name, sign in EXTRAS.items() if sign in text), None)


def pages(*, extra=None):
    paths = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]
    examples = {str(path.relative_to(CHECKOUT)): files(path) for path in paths}
    return [
        page
        for page, found in examples.items()
        if any(name.startswith("test_") for name in found) and extra_needed(found) == extra
    ]


def steady(line):
    for pattern, text in VARYING.items():
        line = re.sub(pattern, text, line)
    return line.strip()


def failures(lines):
    return [line.split()[1] for line in lines if line.startswith(("FAILED ", "ERROR "))]


def check(page, project, *args):
    for name, text in files(page).items():
        (project.path / name).write_text(text, "utf-8")
    sessions = [text.splitlines() for kind, text in blocks(page) if kind == "text" and text.startswith("$ ")]
    for command, *shown in sessions or [["$ pytest"]]:
        plugins = ["-pxdist.plugin", "-ppytest_cov.plugin"] * ("--cov" in command)
        result = project.run(None, "-rfE", "-Werror", *plugins, *args, *shlex.split(command)[2:])
        assert failures(result.outlines) == failures(shown)
        assert result.ret == bool(failures(shown))
        printed = map(steady, result.outlines)
        assert [
            line for line in shown if line != "..." and steady(line) not in printed
        ] == []  # in this order
