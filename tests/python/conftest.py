import os
import sys
from pathlib import Path

import pytest

# Last on the path, so that PYTHONPATH or an installed package wins.
sys.path.append(str(Path(__file__).parents[2] / "build/release/python"))
sys.path.append(str(Path(__file__).parents[1] / "stand_ins"))
pytest.register_assert_rewrite("harness", "public_api")

# The compiler checks its work after each pass.
os.environ["PLAIT_VERIFY"] = "1"

DEVICES = os.environ.get("PLAIT_TEST_DEVICES", "reference,cpu,cuda").split(",")
OPTIONAL = ("peers", "models", "install", "windows")


def pytest_addoption(parser):
    parser.addoption("--peers", action="store_true", help="also compare with PyTorch")
    parser.addoption("--models", action="store_true", help="also download and check published models")
    parser.addoption("--windows", action="store_true", help="also run build/windows under Wine")
    parser.addoption("--install", action="store_true", help="also build and install Plait in every way")
    parser.addoption("--random-weights", action="store_true", help="with --models: download nothing")


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on every back end, or with `fused_device` on the fast ones."""
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", DEVICES)
    if "fused_device" in metafunc.fixturenames:
        metafunc.parametrize("fused_device", [name for name in DEVICES if name != "reference"])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        item.extra_keyword_matches.update(mark.args[0] for mark in item.iter_markers("only_on"))

    def is_wanted(item):
        if any(item.get_closest_marker(name) and not config.getoption(name) for name in OPTIONAL):
            return False
        return all(mark.args[0] in DEVICES for mark in item.iter_markers("only_on"))

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
