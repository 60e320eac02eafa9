"""Runs the tests marked `gpu`, and no others, on the emulator.

pytest -p tests.emulator.plugin tests/attention/test_segments.py [--architecture gfx90a]
"""

import pytest


def pytest_addoption(parser):
    parser.addoption("--architecture", default="gfx942", help="such as gfx90a or sm_90a")


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[i for i in items if not i.get_closest_marker("gpu")])
    items[:] = [item for item in items if item.get_closest_marker("gpu")]


@pytest.fixture(scope="session", autouse=True)
def emulated_gpus(request):
    # A plugin is imported before conftest.py has set JAX's environment.
    import jax

    from emulator.machine import emulated

    devices = jax.devices
    with pytest.MonkeyPatch.context() as patch, emulated(request.config.getoption("architecture")):
        patch.setattr(jax, "devices", lambda backend=None: devices("cpu"))
        yield
