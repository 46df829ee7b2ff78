"""Generates each case for the stores that it applies to."""

import importlib
import inspect
import pkgutil

import pytest

from tests.sources.conformance import stores
from tests.sources.conformance.store import Can, Store


def _discover() -> dict[str, type[Store]]:
    found = {}
    for info in pkgutil.iter_modules(stores.__path__):
        module = importlib.import_module(f"{stores.__name__}.{info.name}")
        for _, kind in inspect.getmembers(module, inspect.isclass):
            if (
                issubclass(kind, Store)
                and kind.__module__ == module.__name__
                and not inspect.isabstract(kind)
            ):
                assert info.name not in found, f"{module.__name__} holds two stores"
                found[info.name] = kind
    return found


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "store" in metafunc.fixturenames:
        needed = getattr(metafunc.function, "needs", Can(0))
        fitting = {name: kind for name, kind in _discover().items() if needed in kind.can}
        assert fitting, f"no store can run {metafunc.function.__name__}"
        kinds = [pytest.param(kind, id=name, marks=kind.marks) for name, kind in fitting.items()]
        metafunc.parametrize("store", kinds, indirect=True)


@pytest.fixture
def store(request: pytest.FixtureRequest) -> Store:
    return request.param(request)
