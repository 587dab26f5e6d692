"""The ways to install that the README names give a package that works away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT

# torch requires a setuptools that is new enough to build with, so no index is needed.
OFFLINE = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    output_of(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", source.parent, source)
    (built,) = source.parent.glob("torchpipe_dsl-*.whl")
    return built


def git_url(source):
    author = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], ["commit", "--message", "All"]):
        output_of("git", *author, *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("made_from", [wheel, git_url])
def test_it_installs_whole_and_runs_the_demo(made_from, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs"))
    output_of(sys.executable, "-m", "pip", "install", *OFFLINE, "--no-compile", "--target", site, made_from(source))

    def files(folder):
        return {path.relative_to(folder) for path in (folder / "torchpipe").rglob("*")}

    assert files(site) == files(source)
    assert sorted(path.name.split("-")[0] for path in site.iterdir()) == ["torchpipe", "torchpipe_dsl"]
    shutil.rmtree(source)
    script = "from torchpipe import demo; print(demo.__file__); demo.main(['--epochs', '2'])"
    output = output_of(sys.executable, "-c", script, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
    assert output.startswith(str(site)) and "Accuracy on" in output
