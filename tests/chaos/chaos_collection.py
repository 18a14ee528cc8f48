"""A file whose collection never ends. Its marker makes pytest start a fork server before the import."""

import pytest
from support import block

print("This file is being collected.", flush=True)
block()


@pytest.mark.mp
def test_that_is_never_reached():
    pytest.fail("the collection has ended")
