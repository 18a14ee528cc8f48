"""Generate projects whose modules have side effects at import, and compare start methods on them.

The fork server imports a module once for many ranks, whereas ``spawn`` imports it in each rank. A test must
not be able to see the difference. To check that, ``generate`` spreads a list of import-time *behaviours* over
test modules, helper modules, conftest files and libraries. Each generated test fails on purpose, with a
message that describes the values that its ranks saw. ``compare`` asserts that these messages are the same
under ``forkserver`` and under ``spawn``.
"""

import random
import re

# Each behaviour is source code that runs at import. It may store values in the dict KEPT for the test to
# observe. If it stores a function, the test calls it and observes the result.
BEHAVIOURS = [
    "import random; random.seed(5)",
    "import random; random.seed(6); KEPT['drawn after a seed'] = random.random()",
    "import random; KEPT['drawn before a seed'] = random.random(); random.seed(7)",
    "import random, time; random.seed(time.time_ns())",
    "import random; state = random.getstate(); random.seed(8); random.setstate(state)",
    "import random; KEPT['own generator'] = random.Random().random",
    "import random; KEPT['seeded generator'] = random.Random(9).random",
    "import numpy.random; numpy.random.seed(10)",
    "from numpy.random import seed; seed(11)",
    "import os; KEPT['rank'] = os.environ.get('MP_RANK')",
    "from os import getenv; KEPT['torchrun rank'] = getenv('RANK')",
    "import os; KEPT['of a fixture'] = os.environ.get('SET_BY_FIXTURE')",
    "import os; os.environ['MODE'] = __name__",
    "import os; os.environ['LIBRARY_MODE'] = __name__; import mode_reader; KEPT['mode'] = mode_reader.MODE",
    "import mode_reader; KEPT['mode'] = mode_reader.MODE",
    "file = open(__file__); KEPT['file'] = lambda: len(file.read(9)) + file.tell()",
    "import mmap; memory = mmap.mmap(-1, 1); KEPT['memory'] = lambda: count_up(memory)",
    "import sqlite3; db = sqlite3.connect('db'); KEPT['db'] = db.execute('select 1').fetchone",
    "import threading; thread = threading.Thread(target=threading.Event().wait, daemon=True); "
    "thread.start(); KEPT['thread'] = thread.is_alive",
    "KEPT['list'] = lambda seen=[]: seen.append(0) or len(seen)",
]
# These behaviours are placed only in the project's own code. When a library does such things, they are for
# its internal use, and the two start methods need not agree.
BEHAVIOURS_OF_THE_PROJECT = [
    "import random; KEPT['drawn'] = random.random()",
    "import numpy.random; KEPT['drawn by numpy'] = numpy.random.rand()",
    "import uuid; KEPT['uuid'] = uuid.uuid4()",
    "from os import getpid; KEPT['pid'] = getpid()",
    "import datetime; KEPT['time'] = datetime.datetime.now()",
    "import multiprocessing; KEPT['name'] = multiprocessing.current_process().name",
    "import numpy.random; KEPT['numpy generator'] = numpy.random.default_rng().random",
    "import os; KEPT['all variables'] = dict(os.environ).get('MP_RANK')",
    "import pathlib; KEPT['settings'] = pathlib.Path('settings').read_text()",
    "import decimal; decimal.getcontext().prec = 5",
    "import os; KEPT['exists'] = os.path.exists('folder/second')",
    "import glob; KEPT['glob'] = sorted(glob.glob('folder/*'))",
    "import pathlib; KEPT['listing'] = list(pathlib.Path('folder').iterdir())",
    "import os; KEPT['direct listing'] = os.listdir('folder')",
    "import configparser; KEPT['optional file'] = configparser.ConfigParser().read('folder/second')",
    "import tempfile; KEPT['temporary folder'] = tempfile.gettempdir()",
    "import subprocess; KEPT['program'] = subprocess.getoutput('echo $MP_RANK')",
    "import mode_reader; KEPT['drawn from a library'] = mode_reader.GENERATOR.randrange(2**64)",
]
BEHAVIOURS_WITH_TORCH = [
    "import torch; torch.manual_seed(12)",
    "import torch; KEPT['weights'] = torch.nn.Linear(2, 1).weight.tolist()",
    "import torch; torch.manual_seed(13); KEPT['seeded weights'] = torch.randn(2).tolist()",
    "import torch\nwith torch.random.fork_rng(): torch.manual_seed(14)",
    "import torch; data = torch.ones(1000, 1000) * 2; KEPT['sum'] = lambda: (data + 1).sum().item()",
]

# The source of the library "observing", which holds KEPT and reads the values in each rank.
SUPPORT = """
import decimal, fcntl, os, pathlib, random, sys
KEPT = {}

def count_up(memory):
    memory[0] += 1
    return memory[0]

def observe():
    import numpy.random
    values = {name: value() if callable(value) else value for name, value in KEPT.items()}
    values |= {"random": random.random(), "numpy": numpy.random.rand(), "MODE": os.environ.get("MODE")}
    values["precision"] = decimal.getcontext().prec
    if WITH_TORCH:
        import torch
        values["torch"] = torch.rand(2).tolist()
    return {name: repr(value) for name, value in values.items()}
"""

# The source of the library "mode_reader", which some behaviours import.
MODE_READER = """
import os, random
MODE = os.environ.get("LIBRARY_MODE")
GENERATOR = random.Random()
"""

# The top-level conftest changes files and variables between the two tests of each module.
CONFTEST = """
import os, pathlib, pytest, pytest_mpharness

@pytest_mpharness.shared
@pytest.fixture(autouse=True)
def surroundings(request, monkeypatch):
    pathlib.Path("folder/second").unlink(missing_ok=True)
    if request.node.callspec.params["number"] == 2:
        monkeypatch.setenv("SET_BY_FIXTURE", "yes")
        # This is not the folder that modules list, where they could see the trial file of a peer's tempfile.
        monkeypatch.setenv("TMPDIR", os.path.abspath("temporary"))
        pathlib.Path("folder/second").touch()
    pathlib.Path("settings").write_text(str(request.node.callspec.params["number"]))
"""

# This test always fails. Its message is the verdict that is compared. It shows each constant value, and for
# any other value whether it is equal between the two ranks and between the two tests.
TESTS = """
import ast, pathlib, pytest, observing

@pytest.mark.mp(torchrun_env={torchrun_env}, timeout=60)
@pytest.mark.parametrize("number", [1, 2])
def test_it(mp_world, number):
    values = mp_world.all_gather(observing.observe())
    orders = mp_world.all_gather(list({{f"layer{{index}}" for index in range(40)}}))
    if mp_world.is_main:
        file = pathlib.Path(__file__).with_suffix(".seen")
        earlier = ast.literal_eval(file.read_text()) if number == 2 else values
        file.write_text(repr(values))
        facts = {{"order of a set": orders[0] == orders[1]}}
        for name, value in sorted(values[0].items()):
            is_constant = value == values[1][name] == earlier[0][name]
            facts[name] = value if is_constant else (value == values[1][name], value == earlier[0][name])
        pytest.fail(f"facts {{facts}}", pytrace=False)
"""
PRELUDE = "from observing import KEPT, count_up\n"


def generate(folder, seed, modules, *, with_torch=False):
    """Write a project with ``modules`` test modules into the folder, and return their relative paths.

    Each behaviour is used once. The seed decides which module gets it, and whether it is placed in the module
    itself, in a helper module, behind a conftest or in a library.
    """
    rng = random.Random(seed)
    behaviours = BEHAVIOURS_WITH_TORCH if with_torch else BEHAVIOURS + BEHAVIOURS_OF_THE_PROJECT
    behaviours = rng.sample(behaviours, len(behaviours))
    files = {
        "settings": "0",
        "folder/first": "",
        "temporary/first": "",
        "conftest.py": CONFTEST,
        "site-packages/observing.py": f"WITH_TORCH = {with_torch}\n{SUPPORT}",
        "site-packages/mode_reader.py": MODE_READER,
    }
    paths = []
    for number in range(modules):
        imports, inline = [], []
        for index, behaviour in enumerate(behaviours[number::modules]):
            name = f"part_{number}_{index}"
            place = rng.choice(["inline", "helper", "conftest", "library"])
            if place == "library" and ("KEPT" not in behaviour and "seed" not in behaviour):
                # Any other change that a library makes at import also stays in effect for later modules.
                place = "helper"
            if place == "library" and behaviour in BEHAVIOURS_OF_THE_PROJECT:
                place = "helper"
            if place == "inline":
                inline.append(f"def {name}():\n    " + behaviour.replace("\n", "\n    ") + f"\n{name}()\n")
            elif place == "conftest":
                files[f"folder_{number}/{name}.py"] = PRELUDE + behaviour
                conftest = f"folder_{number}/conftest.py"
                files[conftest] = files.get(conftest, "") + f"import {name}\n"
            elif place == "helper":
                files[f"folder_{number}/{name}.py"] = PRELUDE + behaviour
                imports.append(f"import {name}\n")
            else:
                files[f"site-packages/{name}.py"] = (
                    f"from observing import count_up\nKEPT = {{}}\n{behaviour}"
                )
                imports.append(f"import {name}\n")
                inline.append(f"KEPT.update({name}.KEPT)\n")
        paths.append(f"folder_{number}/test_{number}.py")
        tests = TESTS.format(torchrun_env=rng.random() < 0.7)
        if with_torch:
            imports.append("import torch\n")
        files[paths[-1]] = "".join([*imports, PRELUDE, *inline, tests])
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return paths


def verdicts(project, method, *paths):
    """Run the modules under one start method, and return each test's message by its file and number."""
    result = project.run(None, f"--mp-start-methods={method}", "-vv", "--tb=no", *paths)
    found = re.findall(r"^FAILED (\S+)::test_it\[(\d)-\w+\] - (.*)$", result.stdout.str(), re.MULTILINE)
    assert len(found) == 2 * len(paths), result.stdout.str()
    assert all("facts {" in message for *_, message in found), result.stdout.str()
    return {(path, number): message for path, number, message in found}


def compare(project, monkeypatch, seed, modules, alone, *, with_torch=False):
    """Generate a project, and assert that ``forkserver`` and ``spawn`` give the same verdicts on it.

    All ``modules`` test modules first run in one session. The first ``alone`` of them then each run in a
    session of their own.
    """
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    monkeypatch.setenv("PYTHONPATH", str(project.path / "site-packages"), prepend=":")
    paths = generate(project.path, seed, modules, with_torch=with_torch)
    selections = [paths] + [[path] for path in paths[:alone]]
    for chosen in selections:
        found = verdicts(project, "forkserver", *chosen)
        expected = verdicts(project, "spawn", *chosen)
        for test, verdict in expected.items():
            assert found[test] == verdict, f"{test} of {chosen}:\n{found[test]}\nand under spawn:\n{verdict}"
