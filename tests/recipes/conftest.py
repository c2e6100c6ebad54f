import pytest


@pytest.fixture(autouse=True)
def _recipes_raise_no_alarm(no_alarm):
    pass
