import pytest

from tests.server.support import serving

SCRIPT = (b"Hm", b"</think>", b"\n\n", b"One ", b"\xf0\x9f", b"\x8c\xb3", b" grows", b" here.")


@pytest.fixture
async def scripted(loaded_with):
    """Thinks "Hm", and says "One 🌳 grows here."."""
    async with serving(loaded_with({"script": SCRIPT})) as client:
        yield client


@pytest.fixture
async def babbling(loaded_with):
    async with serving(loaded_with()) as client:
        yield client
