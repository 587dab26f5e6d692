import gc
import inspect
import os
import re
import signal
import sys

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from tests.stored import RELEASES
from torchpipe.storage import source_code

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
# Shrinking a failing run takes minutes, so it has to be asked for: --hypothesis-profile=seeded.
settings.register_profile("quick", settings.get_profile("seeded"), phases=[Phase.explicit, Phase.generate])
settings.load_profile("quick")

# The models are tiny and the test processes share the cores.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TORCHPIPE_FULL_TRACEBACK"] = "1"

# The mark itself, or the `device` fixture, one of whose values has it.
NAMES_A_CUDA_TEST = re.compile(r"mark\.cuda\b|def test_\w+\([^)]*\bdevice\b")


# These start processes, generate kernels, train real models or stop runs at many points. `make test-fast` skips them.
SLOW = re.compile(
    r"(compile|distributed|docs|export|extending|slicing)/.*"
    r"|data/test_(cache|cursor|devices|nestings|ranks|resume|workers)\.py"
    r"|detection/test_(chains|notebook)\.py"
    r"|diagnose/test_(findings|no_trace)\.py"
    r"|loggers/test_(loggers|mlflow|outages)\.py"
    r"|loop/test_(errors|failures|interactive|signals|stages)\.py"
    r"|ops/test_item_counts\.py"
    r"|optim/test_scaled_sums\.py"
    r"|recipes/test_recipes\.py"
    r"|report/test_kernel\.py"
    r"|state/test_(changing|edits|exact|other_script|scripts)\.py"
    r"|storage/test_(folder|frozen_files|remote|run_record|stores|weight_files)\.py"
    r"|sweeps/test_(notebook|processes|sweep)\.py"
    r"|utils/test_devices\.py"
    r"|test_(gpu_command|install|together)\.py"
)


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="collect only the unit tests")


def pytest_configure(config):
    if not config.pluginmanager.hasplugin("timeout"):
        config.addinivalue_line("markers", "timeout: does nothing, as pytest-timeout is not installed")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("fast") and SLOW.fullmatch(os.path.relpath(collection_path, os.path.dirname(__file__))):
        return True
    # A machine with a GPU may lack the optional packages that the other files import.
    if config.option.markexpr == "cuda" and collection_path.match("test_*.py"):
        return not NAMES_A_CUDA_TEST.search(collection_path.read_text()) or None
    return None


def pytest_collection_modifyitems(items):
    for path in {item.path for item in items if item.get_closest_marker("cuda")}:
        if not NAMES_A_CUDA_TEST.search(path.read_text()):
            raise pytest.UsageError(f"`pytest -m cuda` would pass over {path}. Write pytest.mark.cuda in that file.")
    items.sort(key=turn_of)


def turn_of(item):
    """Once torch.compile has run, `launch` may no longer fork, and each process then takes seconds to start.

    The long tests of the whole package come early too, or one core would idle at the end.
    """
    folder = item.path.parent.name
    names = set(inspect.unwrap(item.function).__code__.co_names)
    launches = {"distributed", "launch"} <= names or "on_all" in names
    has_ranks = (launches or "ranks" in item.nodeid) and folder != "compile"
    return [folder == "distributed", has_ranks, folder == "sweeps", folder == "tests", True].index(True)


def pytest_collection_finish():
    """The imported libraries are a million objects, which each full garbage collection would walk."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 20)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", params=RELEASES, ids=lambda path: path.name)
def release(request):
    """The folder of the files that one release wrote."""
    return request.param


@pytest.fixture(scope="session")
def _collected_modules():
    return set(sys.modules)


@pytest.fixture(scope="module", autouse=True)
def _a_project_of_one_test_file(request, _collected_modules):
    """A run copies the imported files that git tracks, and would search the whole suite for secrets each time.

    Of the modules that were there before the first test, it sees only the script, the test's file and the helpers.
    """
    hidden = _collected_modules - {"__main__", request.module.__name__, "tests.helpers"}
    find = source_code._imported_files
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source_code, "_imported_files", lambda names: find([n for n in names if n not in hidden]))
        yield


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """What earlier files have imported or cached need not be walked by each full garbage collection."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    """Until CUDA is initialized, ``torch.manual_seed`` formats a traceback for each kind of device."""
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)


@pytest.fixture(autouse=True)
def _ctrl_c_works():
    """A test runner started in the background inherits an ignored SIGINT."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """Only a power cut would show the difference, and syncing takes a third of a small run's time."""
    monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture(autouse=True)
def _no_timing_of_guards(monkeypatch):
    """For a log message, Dynamo flushes the processor's caches after each trace."""
    if guards := sys.modules.get("torch._dynamo.guards"):
        monkeypatch.setattr(guards, "profile_guard_manager", lambda *_: 0.0, raising=False)
