from pathlib import Path

import jax
import pytest

from jaxgd._core import jit as compiling

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("the reference data in ../shared is absent")
    return SHARED


@pytest.fixture
def compilations(monkeypatch):
    """A list that gains an entry each time XLA compiles."""
    monkeypatch.setattr(compiling, "MOST_PROGRAMS", 10**6)
    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("JAX finds no GPU")
