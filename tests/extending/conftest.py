import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "examples" / "operator-package"


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """The folder into which pip has installed the example package, and nothing else."""
    folder = tmp_path_factory.mktemp("trainkit")
    source = shutil.copytree(SOURCE, folder / "source")  # a build writes into its source
    # torch requires a setuptools that is new enough to build it, so no index is needed.
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--check-build-dependencies", "--no-cache-dir"]
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", source]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    shutil.rmtree(source)
    return folder / "site"


@pytest.fixture(scope="session")
def kit(site):
    """The installed package."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        yield importlib.import_module("trainkit")
