"""How the stored files were made: ``python -m tests.stored.write FOLDER``, with the package as released.

Release 0.1.0 is commit 56299e0, and 0.2.0 is b546cee.

Stored files are never rewritten: a test that fails on one has found a break for those who hold such files.
A later release that writes something new adds a folder of its own.
"""

import contextlib
import io
import json
import lzma
import os
import pickle
import signal
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import torch

import torchpipe as tp
from tests.stored import feeds, loops, pickles


def interrupt(run, at, before=lambda: None):
    """Call ``run(probe)``, and press Ctrl-C on the last rank in the batch ``at``."""

    def probe():
        if loops.where() == at and tp.distributed.rank() == tp.distributed.world_size() - 1:
            before()
            signal.raise_signal(signal.SIGINT)

    with contextlib.suppress(KeyboardInterrupt):
        run(probe)
        raise AssertionError(f"The run never came to {at}.")


def tidy(folder):
    """Drop what tells of the machine, and what no resume reads."""
    for path in [*folder.glob("events.*"), folder / "log.txt", folder / ".lock"]:
        path.unlink()
    manifest = json.loads((folder / "run.json").read_text())
    packages = {name: manifest["packages"][name] for name in ("torch", "numpy", "torchpipe")}
    manifest |= {"command": ["train.py"], "platform": "Linux", "packages": packages}
    manifest.pop("git", None)
    (folder / "run.json").write_text(json.dumps(manifest, indent=2) + "\n")


def write_two_ranks(folder):
    def on_each():
        interrupt(lambda probe: loops.run_everything(folder, probe=probe), ("train", 2, 2))

    tp.distributed.launch(on_each, 2)
    tidy(folder)


def write_evaluation(folder):
    clock = time.monotonic
    with contextlib.ExitStack() as stack:

        def let_an_hour_pass():
            stack.enter_context(mock.patch("time.monotonic", lambda: clock() + 3600))

        interrupt(lambda probe: loops.run_everything(folder, probe=probe), ("valid", 2, 2), let_an_hour_pass)
    tidy(folder)


def write_compiled(folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*more than 16 graphs")
        interrupt(lambda probe: loops.run_compiled(folder, True, probe=probe), ("train", 1, 2))
    tidy(folder)


def write_positions(name, kinds):
    positions = {"draws": feeds.draws()}
    for kind in kinds:
        with feeds.FEEDS[kind]() as feed:
            before, _iterator = feeds.up_to_the_position(kind, feed)
            positions[kind] = {"before": before, "state": feed.state_dict()}
    torch.save(positions, content := io.BytesIO())
    # Most of it is the same few states of generators, over and over.
    Path(f"{name}.pt.xz").write_bytes(lzma.compress(content.getvalue()))


def write_caches(folder):
    for kind, make in feeds.CACHED.items():
        with make(cache=folder / kind) as feed:
            list(feed)


def write_pickles(folder):
    folder.mkdir()
    for name, (build, _) in pickles.PICKLED.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(build()))


def main(folder):
    folder.mkdir()  # refuses one that is there
    os.chdir(folder)  # so that all paths in the files are relative
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    # A checkpoint names TensorBoard's files, and those are named for the host.
    with mock.patch("socket.gethostname", lambda: "host"):
        write_two_ranks(Path("two-ranks"))
        tp.distributed.launch(lambda: write_positions(f"positions-rank-{tp.distributed.rank()}", feeds.ON_TWO_RANKS), 2)
        write_positions("positions", feeds.FEEDS)
        write_evaluation(Path("evaluation"))
        write_caches(Path("caches"))
        write_pickles(Path("pickles"))
        write_compiled(Path("compiled"))  # last, since `launch` cannot fork after it


if __name__ == "__main__":
    main(Path(sys.argv[1]))
