import pytest

from tests.image.builder import built_image


@pytest.fixture(scope="session")
def builder():
    with built_image() as builder:
        yield builder
