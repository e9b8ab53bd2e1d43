import re
from pathlib import Path

import jax
import pytest
from bench import simulated

from jaxgd._core import jit as compiling

simulated.add_devices()
simulated.watch_programs()

SHARED = Path(__file__).resolve().parents[2] / "shared"
QUICK = {"designs", "extending", "gradients", "hard_data", "losses", "routes", "saving", "shortcuts", "tables"}
# Those of their tests that are large, or that compile a whole loop for each case.
SLOW = "jit|vmap|50000|thousand|ill_conditioned|weights_are_counts|flat_stretch|hinge|(smooth_losses|bound).*L-BFGS"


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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem.removeprefix("test_") in QUICK and not re.search(SLOW, item.name):
            item.add_marker("quick")
