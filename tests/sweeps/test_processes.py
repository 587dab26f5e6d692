"""Sweeps whose processes are killed: the script itself, and a worker of each kind of executor."""

import functools
import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest

import torchpipe as tp
from tests.helpers import ROOT
from tests.sweeps.members import assert_each_equals_its_run_alone, build, build_and_die_once
from torchpipe.distributed.launching import _can_fork


@pytest.fixture
def starter():
    build()  # the first optimizer imports torch's compiler, which forked processes then have
    return multiprocessing.get_context("fork" if _can_fork() else "spawn")


@pytest.fixture
def sweep(tmp_path):
    make = functools.partial(build_and_die_once, marker=tmp_path / "killed")
    return functools.partial(tp.sweep, make, run_dir=tmp_path / "runs", progress=False)


def assert_resumed_exactly(runs, folder):
    assert sum("resumed from 000001-step-3" in log.read_text() for log in folder.glob("runs/fold=1*/log.txt")) >= 1
    assert_each_equals_its_run_alone(runs)


def test_a_sweep_over_seeds_folds_and_rates_is_killed_and_ends_as_its_runs_alone(sweep, starter, tmp_path):
    grid = {"lr": [0.1, 0.3], "fold": range(2), "seed": range(2)}
    (script := starter.Process(target=sweep, args=(grid,))).start()
    script.join()
    assert script.exitcode == -signal.SIGKILL and len(tp.Runs.load(tmp_path / "runs")) == 2
    assert_resumed_exactly(sweep(grid), tmp_path)


def test_a_process_pool_loses_a_worker(sweep, starter, tmp_path):
    grid = {"lr": [0.1], "fold": range(2), "seed": range(2)}
    with ProcessPoolExecutor(2, starter) as pool, pytest.raises(ExceptionGroup) as caught:
        sweep(grid, executor=pool)
    assert caught.group_contains(BrokenProcessPool)
    with ProcessPoolExecutor(2, starter) as pool:
        assert_resumed_exactly(sweep(grid, executor=pool), tmp_path)


def test_a_function_from_a_notebook_cell_reaches_workers_that_were_there_before(starter):
    cell = {"__name__": "__main__", "build": build}
    with ProcessPoolExecutor(1, starter) as pool:
        pool.submit(int).result()
        exec("import torch\nclass Net(torch.nn.Linear): pass\ndef make(lr): return build(lr, net=Net(6, 3))", cell)
        runs = tp.sweep(cell["make"], {"lr": [0.1, 0.2]}, executor=pool, progress=False)
    assert_each_equals_its_run_alone(runs, cell["make"])


def test_dask_gives_a_killed_workers_member_to_another(sweep, starter, tmp_path):
    dask, distributed = pytest.importorskip("dask"), pytest.importorskip("distributed")
    settings = {
        "distributed.worker.multiprocessing-method": starter.get_start_method(),
        "temporary-directory": tmp_path,
    }
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with dask.config.set(settings), distributed.LocalCluster(**options) as cluster, cluster.get_client() as client:
        runs = sweep({"lr": [0.1], "fold": range(2)}, executor=client.get_executor())
        # Once Dask has given a member up, the same call still resumes it.
        (tmp_path / "killed").unlink()
        cluster.scheduler.allowed_failures = 0
        with pytest.raises(ExceptionGroup) as caught:
            sweep({"lr": [0.2], "fold": [1]}, executor=client.get_executor())
        assert caught.group_contains(distributed.KilledWorker)
        assert_each_equals_its_run_alone(sweep({"lr": [0.2], "fold": [1]}, executor=client.get_executor()))
    assert_resumed_exactly(runs, tmp_path)


def test_submitits_job_is_killed(sweep, tmp_path, monkeypatch):
    submitit = pytest.importorskip("submitit")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(submitit.Job, "_results_timeout_s", 0)  # how long it waits for a dead job's file
    grid = {"lr": [0.1], "fold": range(2)}
    with pytest.raises(ExceptionGroup, match="1 of 2 runs failed") as caught:
        sweep(grid, executor=submitit.LocalExecutor(tmp_path / "jobs"))
    assert_each_equals_its_run_alone(caught.value.runs)
    assert_resumed_exactly(sweep(grid), tmp_path)


def test_several_ranks_run_each_member_together(tmp_path, monkeypatch):
    def both():
        runs = tp.sweep(lambda lr: build(lr), {"lr": [0.1, 0.2]}, run_dir=tmp_path, progress=False)
        tp.seed(0)
        return dict(runs[1]), dict(build(0.2, progress=False).run())

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    in_sweep, alone = tp.distributed.launch(both, 2)
    assert in_sweep == alone and len(tp.Runs.load(tmp_path)) == 2
