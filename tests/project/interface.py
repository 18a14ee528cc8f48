"""What the plugin offers, read from the plugin itself, for the tests of its help and its manual."""

import pytest

from pytest_mpharness import plugin
from pytest_mpharness._model import option_table
from pytest_mpharness._plugin import fixture_options, markers

_parser = pytest.Parser(_ispytest=True)
plugin.pytest_addoption(_parser)

FLAGS = [option.names()[0] for option in _parser.getgroup("mpharness").options]
INI_KEYS = list(_parser._inidict)
FIXTURES = [name for name in vars(plugin) if name.startswith("mp_")]
MARKER_OPTIONS = [*option_table.KEYWORDS, *markers._FLAGS, *fixture_options.PLACEMENTS]

assert all((FLAGS, INI_KEYS, FIXTURES))
