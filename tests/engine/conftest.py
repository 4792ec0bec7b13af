from functools import partial

import pytest

from tests.engine.virtual import virtual_world


@pytest.fixture
def world_with(loaded_with):
    return partial(virtual_world, loaded_with())
