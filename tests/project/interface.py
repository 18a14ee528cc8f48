"""Lists of the plugin's flags, ini keys, fixtures and marker options.

They are read from the plugin itself, so the tests of the help and the manual notice any new entry.
"""

import pytest

from pytest_mpharness import plugin
from pytest_mpharness._model import option_table
from pytest_mpharness._plugin import fixture_options, markers

_parser = pytest.Parser(_ispytest=True)
plugin.pytest_addoption(_parser)

FLAGS = [option.names()[0] for option in _parser.getgroup("mpharness").options]
INI_KEYS = list(_parser._inidict)
FIXTURES = [name for name in vars(plugin) if name.startswith("mp_")]
MARKER_OPTIONS = [*option_table.KEYWORDS, *markers._BOOLEAN_OPTIONS, *fixture_options.PLACEMENTS]

# An empty list would let the tests that use it pass without checking anything.
assert all((FLAGS, INI_KEYS, FIXTURES))
