import gc
import inspect
import os
import re
import signal
import threading
import time
import weakref
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import torchpipe as tp
from tests.data.helpers import Noisy, read, resources, take, time_limits
from tests.processes import Script, has_ended, run_script, until
from torchpipe.data import torch_private
from torchpipe.data.cursor import Cursor

PARALLEL = [{}, {"threads": 2}, {"workers": 2}]


@pytest.fixture
def nothing_left():
    gc.collect()
    gc.disable()  # nothing may depend on the collector
    before = resources()
    yield lambda: all(now <= then for now, then in zip(resources(), before))
    gc.enable()


@pytest.mark.parametrize("options", PARALLEL)
def test_an_error_keeps_its_type_and_names_the_sample(options, nothing_left):
    class Odd(LookupError):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def transform(sample):
        if sample == "f.txt":
            raise Odd("this", "that")
        return sample

    seen, feed = [], tp.Feed([f"{letter}.txt" for letter in "abcdefgh"], 2, transform=transform, **options)
    with pytest.raises(Odd, match=r"(?s)this and that.*sample 5 \(f\.txt\)"):
        seen.extend(feed)
    assert len(seen) == 2 and nothing_left()


def test_an_error_from_a_worker_keeps_its_attributes_and_shows_where():
    def opener(name):
        return Path(name).read_text()

    with pytest.raises(FileNotFoundError, match="in opener") as caught:
        take(tp.Feed(["no such file"], 1, transform=opener, workers=1))
    assert caught.value.filename == "no such file"


def test_stop_iteration_in_a_transform_is_not_the_end_of_the_pass():
    for options in PARALLEL:
        with pytest.raises((RuntimeError, StopIteration)):
            take(tp.Feed(range(8), 2, transform=lambda index: next(iter(())) if index == 5 else index, **options))


def test_a_batch_that_cannot_be_sent_is_an_error():
    with pytest.raises(TypeError, match="could not send"):
        take(tp.Feed(range(4), 2, transform=lambda _: threading.Lock(), workers=1))


def test_a_killed_worker_is_an_error_and_reading_can_carry_on(tmp_path, nothing_left):
    def fatal(index):
        if index == 6 and not (tmp_path / "once").exists():
            (tmp_path / "once").touch()
            until((tmp_path / "second batch").exists)  # this worker's earlier batch has arrived
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    cursor, seen = Cursor(tp.Feed(range(12), 2, transform=fatal, workers=2), training=True), []
    with pytest.raises(RuntimeError, match="worker"):
        for batch, _ in cursor.open():
            seen.append(batch.tolist())
            if len(seen) == 2:
                (tmp_path / "second batch").touch()
    assert nothing_left()
    assert seen + read(cursor) == torch.arange(12).view(6, 2).tolist()
    cursor.release()


@pytest.mark.timeout(60)
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("kind", ["feed", "loader"])
def test_a_worker_that_dies_with_a_batch_half_sent_is_an_error_of_the_next_fetch(kind, workers, monkeypatch):
    rows, others = [bytes(1 << 20)] * 8, set(psutil.Process().children())  # more than a pipe holds
    data = tp.Feed(rows, 1, workers=workers) if kind == "feed" else DataLoader(rows, num_workers=workers)
    cursor = Cursor(data, training=True)
    started, take_over = [], torch_private._take_over
    monkeypatch.setattr(torch_private, "_take_over", lambda each: take_over(each) or started.append(each))
    next(batches := cursor.open())
    (iterator,) = started
    until(iterator._worker_result_queue._reader.poll)
    for worker in (killed := set(psutil.Process().children()) - others):
        worker.kill()
    until(lambda: all(has_ended(worker.pid) for worker in killed))  # torch would raise here
    with pytest.raises(RuntimeError, match=r"worker.*exited unexpectedly") as caught:
        list(batches)
    assert "Killed" in str(caught.value.__cause__)


@pytest.mark.timeout(60)
def test_a_worker_that_dies_with_torchs_lock_held_hangs_nothing():
    def fatal(_):
        (event,) = (each.frame.f_locals["done_event"] for each in inspect.stack(0) if each.function == "_worker_loop")
        event._cond.acquire()  # as it does for a moment before each batch
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RuntimeError, match="worker"):
        take(tp.Feed(range(4), 1, transform=lambda index: fatal(index) if index else index, workers=1))


@pytest.mark.parametrize("options", PARALLEL[1:])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ending", ["close", "drop", "release"])
def test_nothing_outlives_a_feed(ending, stream, options, nothing_left):
    def samples():
        yield from torch.rand(64, 3)

    feed = tp.Feed(samples if stream else list(samples()), 2, **options)
    cursor = Cursor(feed, training=True)
    next(batches := cursor.open() if ending == "release" else iter(feed))
    next(batches)
    assert not nothing_left()
    if ending == "drop":
        del feed, cursor, batches
    else:
        feed.close() if ending == "close" else cursor.release()
    assert nothing_left()


def test_workers_are_kept_between_passes_and_come_back_after_close():
    with tp.Feed(range(4), 1, transform=lambda _: os.getpid(), workers=2) as feed:
        first = take(feed)
        assert take(feed) == first and len({*map(tuple, first), (os.getpid(),)}) == 3
        batches = iter(feed)
        next(batches)
        feed.close()
        assert len(rest := take(batches)) == 3 and rest[0] not in first


@pytest.mark.timeout(60)
@pytest.mark.parametrize("kind", ["feed", "loader"])
def test_release_is_quick_with_busy_or_dead_workers(kind, nothing_left):
    class Slow(Noisy):
        def __getitem__(self, index):
            time.sleep(600 if index else 0)
            return index

    others = psutil.Process().children()
    for kill in (False, True):
        data = tp.Feed(Slow(8), 1, workers=2) if kind == "feed" else DataLoader(Slow(8), num_workers=2)
        cursor = Cursor(data, training=True)
        read(cursor, 1)
        handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's would raise here, in the test
        for worker in set(psutil.Process().children()) - set(others) if kill else ():
            worker.kill()
        with time_limits() as limits:
            cursor.release()
        signal.signal(signal.SIGCHLD, handler)
        assert limits and sum(limits) < 4 and nothing_left()
        assert cursor.state_dict()["offset"] == 1


SIGNALLED = """
import os, signal, torch, torchpipe as tp
from torchpipe.data.cursor import Cursor

signal.signal(signal.SIGTERM, lambda *_: None)
signal.signal(signal.SIGINT, lambda *_: None)
loader = torch.utils.data.DataLoader(range(20), 2, num_workers=2, persistent_workers=True)
cursors = [Cursor(data, training=True) for data in (loader, tp.Feed(range(20), 2, workers=2))]
for cursor in cursors:
    next(cursor.open()), next(cursor.open())
os.killpg(0, signal.SIGTERM)
os.killpg(0, signal.SIGINT)
print([len(list(cursor.open())) for cursor in cursors])
"""


def test_signals_to_the_group_are_left_to_the_main_process_and_exit_does_not_hang():
    result = run_script("-c", SIGNALLED)
    assert (result.returncode, result.stdout.strip()) == (0, "[8, 8]"), result.stderr


SPAWNED = """
import math, multiprocessing, sys, torchpipe as tp

def from_a_cell(sample):
    return sample

multiprocessing.set_start_method("spawn")
for transform in (lambda sample: sample, from_a_cell):
    try:
        list(tp.Feed(range(4), 2, transform=transform, workers=1))
    except tp.PipelineError as error:
        print(error)
list(tp.Feed([1, 4, 9], 2, transform=math.sqrt, cache=sys.argv[1]))
print([batch.tolist() for batch in tp.Feed([1, 4, 9], 2, transform=math.sqrt, cache=sys.argv[1], workers=1)])
"""


def test_spawned_workers_run_importable_code_and_explain_the_rest(tmp_path):
    result = run_script("-c", SPAWNED, tmp_path)
    lambda_, cell, batches = result.stdout.splitlines()
    assert "<lambda>" in lambda_ and "from_a_cell" in cell and "threads=" in cell
    assert batches == "[[1.0, 2.0], [3.0]]", result.stderr


def test_torch_still_has_the_private_parts_that_are_used():
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
    iterator = torch_private.start(loader)
    try:
        assert loader._iterator is iterator and hasattr(iter(DataLoader(range(2))), "_sampler_iter")
        names = "_workers _index_queues _worker_result_queue _workers_done_event _worker_pids_set _shutdown"
        assert set(names.split()) <= vars(iterator).keys()
        assert {"_thread", "_reader", "_writer"} <= vars(iterator._worker_result_queue).keys()
        # These exist only with a GPU.
        assert {"_pin_memory_thread", "_pin_memory_thread_done_event"} <= set(type(iterator).__init__.__code__.co_names)
        assert (
            hasattr(torch._C, "_remove_worker_pids") and "_worker_info" in torch.utils.data.get_worker_info.__globals__
        )
    finally:
        torch_private.stop_persistent_workers(loader)
    package = Path(torch_private.__file__).parent
    pattern = r"(loader|source|items)\._(iterator|workers|sampler_iter)|torch\._C|data\._utils"
    assert [path.name for path in package.rglob("*.py") if re.search(pattern, path.read_text())] == ["torch_private.py"]


def test_a_feed_whose_transform_is_its_owners_method_is_freed(nothing_left):
    class Owner:
        def __init__(self, **options):
            self.rows = torch.zeros(8)
            self.feed = tp.Feed(self.rows, 2, transform=self.double, **options)
            take(self.feed)

        def double(self, row):
            return 2 * row

    rows = [weakref.ref(Owner(**options).rows) for options in PARALLEL]
    gc.collect()
    assert [each() for each in rows] == [None] * 3 and nothing_left()


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("kind", ["feed", "loader"])
def test_a_failure_to_start_a_worker_is_an_error_and_ends_the_others(kind, monkeypatch, nothing_left):
    fork, forked = os.fork, []

    def fails_the_third_time():
        if len(forked) == 2:
            raise BlockingIOError("no more processes")
        forked.append(pid := fork())
        return pid

    monkeypatch.setattr(os, "fork", fails_the_third_time)
    data = tp.Feed(range(8), 2, workers=3) if kind == "feed" else DataLoader(range(8), num_workers=3)
    with pytest.raises(BlockingIOError) as caught:
        read(Cursor(data, training=True))
    assert caught.traceback and not any(map(psutil.pid_exists, forked))


KILLED = """
import multiprocessing, os, signal, sys, time, psutil, torchpipe as tp

multiprocessing.set_start_method(sys.argv[1])
multiprocessing.set_forkserver_preload(["torchpipe"])  # or else each worker imports torch
batches = iter(tp.Feed([0, 0, 600, 600], 1, transform=time.sleep, workers=2))
next(batches), next(batches)
print(*(child.pid for child in psutil.Process().children(recursive=True)), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_busy_workers_end_with_a_killed_main_process(method):
    with Script("-c", KILLED, method) as main:
        assert main.wait() == -signal.SIGKILL
        pids = list(map(int, main.output().split()))
        until(lambda: all(map(has_ended, pids)), 60)
    assert len(pids) >= 2


HUNG = """
import os, signal, sys, time, torch, torchpipe as tp
from tests.data.helpers import time_limits
from torchpipe.data.cursor import Cursor

class Interrupt(BaseException):
    pass

MAIN, places = os.getpid(), []

def interrupt(number, frame):
    places.append((frame.f_code, frame.f_lasti))
    if places[-3:] == places[-1:] * 3:  # it stands still, so it waits
        signal.setitimer(signal.ITIMER_REAL, 0)
        places.clear()
        raise Interrupt

def hang(index):
    if index == 2:
        os.kill(MAIN, signal.SIGUSR2)
        time.sleep(600)
    return index

def stream():
    yield from map(hang, range(8))

signal.signal(signal.SIGALRM, interrupt)
signal.signal(signal.SIGUSR2, lambda *_: signal.setitimer(signal.ITIMER_REAL, 0.03, 0.03))
for data in (
    tp.Feed(range(8), 1, transform=hang, threads=2),
    tp.Feed(range(8), 1, transform=hang, workers=1),
    tp.Feed(stream, 1, workers=1),
    torch.utils.data.DataLoader(range(8), num_workers=1, collate_fn=lambda s: hang(*s), persistent_workers=True),
    tp.Feed(range(40), 1, transform=hang, workers=1, cache=sys.argv[1]),
):
    cursor, taken = Cursor(data, training=True), 0
    try:
        for _ in cursor.open():
            taken += 1
    except Interrupt:
        with time_limits() as limits:
            cursor.release()
        print(cursor.state_dict()["offset"] == taken, sum(limits) < 5)
"""


def test_a_signal_handler_can_interrupt_the_wait_for_a_hung_worker_or_thread(tmp_path):
    result = run_script("-c", HUNG, tmp_path)
    assert (result.returncode, result.stdout.split()) == (0, ["True"] * 10), result.stderr
    assert not list(tmp_path.iterdir())


RENAMED = """
from torch.utils.data import DataLoader, dataloader
from tests.processes import forget_torchpipe

forget_torchpipe()
names = ["_SingleProcessDataLoaderIter", "_MultiProcessingDataLoaderIter"]
single, multi = (vars(dataloader).pop(name) for name in names)
DataLoader._get_iterator = lambda self: (multi if self.num_workers else single)(self)


import torchpipe as tp

for workers in (0, 1):
    feed, resumed = (tp.Feed(DataLoader(range(4), 2, num_workers=workers)) for _ in range(2))
    next(iter(feed))
    resumed.load_state_dict(feed.state_dict())
    print([batch.tolist() for batch in resumed])
"""


def test_the_package_imports_and_resumes_if_torch_renames_its_loader_iterators():
    result = run_script("-c", RENAMED)
    assert result.stdout.splitlines() == ["[[2, 3]]"] * 2, result.stderr


def test_a_torch_that_keeps_its_workers_elsewhere_is_reported(monkeypatch):
    monkeypatch.setattr(torch_private, "_WORKER_ATTRIBUTES", ("_renamed",))
    with pytest.warns(tp.TorchpipeWarning, match="cannot find a DataLoader's workers"):
        assert take(tp.Feed(DataLoader(range(4), 2, num_workers=1))) == [[0, 1], [2, 3]]


IN_A_CYCLE = """
import gc, multiprocessing, torch, torchpipe as tp

torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.1
loader = torch.utils.data.DataLoader(range(4), 2, num_workers=1, persistent_workers=True)
loader.itself = loader
list(tp.Feed(loader))
del loader
gc.collect()
print(len(multiprocessing.active_children()), flush=True)
"""


def test_the_workers_of_a_loader_that_the_garbage_collector_frees_do_not_hold_up_the_exit():
    with Script("-c", IN_A_CYCLE) as main:
        until(lambda: main.poll() is not None or main.output())
        assert main.output().strip() == "0" and main.wait() == 0
