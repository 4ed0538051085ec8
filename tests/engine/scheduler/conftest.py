import pytest

from tests.engine.scripted.engine import Engine, Mode


@pytest.fixture(params=[1, 2], ids=["sync", "async"])
def start(request):
    engines = []

    def start(**options):
        engines.append(Engine(Mode(in_flight=request.param, **options)))
        return engines[-1]

    yield start
    for engine in reversed(engines):
        engine.close()
