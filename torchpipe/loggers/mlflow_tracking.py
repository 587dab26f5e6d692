"""The MLflow logger."""

import collections
import contextlib
import functools
import os
import re
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from torchpipe.loggers import media
from torchpipe.loggers.base import Logger, Status
from torchpipe.loggers.outbox import Outbox
from torchpipe.storage.files import PathLike, encodable
from torchpipe.storage.layout import METRICS
from torchpipe.storage.log_files import read_metrics
from torchpipe.utils import rng_state
from torchpipe.utils.errors import PipelineError, require
from torchpipe.utils.redaction import redact, redact_mapping
from torchpipe.utils.reprs import short_repr

ID_TAG = "torchpipe.id"
_STATUSES = {
    "finished": "FINISHED",
    "stopped": "FINISHED",
    "interrupted": "KILLED",
    "diverged": "FAILED",
    "failed": "FAILED",
}
_JITTER = "MLFLOW_HTTP_REQUEST_BACKOFF_JITTER"
_BATCH = 1000  # MLflow's limit for one request
_LONGEST_NAME = 250
_LONGEST_VALUE = 6000


class MLflow(Logger):
    """Log to MLflow. It needs the extra ``mlflow``.

    A run is started when the Loop runs, on rank 0 only, and gets its final status when ``run()`` returns. A later
    ``run()`` continues the same MLflow run, and so does a process that resumes from the run folder. A thread sends
    the values, so an outage neither holds training up nor drops them.

    Args:
        run: A run from ``mlflow.start_run``, or its id. It is left open. With no arguments, the active run if any.
            Otherwise the run that ``MLFLOW_RUN_ID`` names, if that is set and ``tracking_uri`` is not given.
        tracking_uri: A server or a store, such as ``"sqlite:///mlflow.db"``. By default, MLflow's own setting.
        experiment: The experiment's name; it is created if necessary. By default, MLflow's own setting.
        run_name: The name of a new run.
        tags: The tags of a new run.

    The server must answer when ``run()`` starts. At its end, ``run()`` waits until three more tries have failed or
    nothing has got through for 150 seconds, or for 5 after a signal, and warns if something is left. The next ``run()``
    sends that. A process that resumes sends the numbers in ``metrics.csv`` that MLflow lacks, but no texts or media.

    - The status is FINISHED also after an early stop, KILLED after a signal, and FAILED after divergence or an error.
      The tag ``torchpipe.ending`` has the reason, and ``torchpipe.id`` finds the run again.
    - The run of ``MLFLOW_RUN_ID`` is ended too. On Databricks outside a notebook, give ``experiment``.
    - MLflow cannot change a parameter, so a new value after a resume is the tag ``changed/<name>``.
    - Texts are the files ``text/<name>/step-<step>.txt``, and sounds lie under ``audio/`` likewise.
    - Characters other than letters, digits, spaces and ``_-./`` in a name become ``_``. A file store cannot hold a name
      that is the folder of another. So in any store, ``loss/part`` after ``loss`` becomes ``loss.part``, and ``loss``
      after ``loss/part`` becomes ``loss_``.
    - While the logger is open, ``MLFLOW_HTTP_REQUEST_BACKOFF_JITTER`` is 0 unless you have set it. MLflow would
      otherwise draw its retry delays from Python's global generator, and so change the run.
    """

    def __init__(
        self,
        run: Any = None,
        *,
        tracking_uri: PathLike | None = None,
        experiment: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        self._mlflow = require("mlflow", "mlflow", "tp.loggers.MLflow")
        self._has_options = experiment is not None or run_name is not None or tags is not None
        self._users_run = getattr(getattr(run, "info", None), "run_id", run)
        if run is not None and (self._has_options or not re.fullmatch("[0-9a-f]{32}", str(self._users_run))):
            raise PipelineError(
                f"MLflow takes a run or the options for one, and got {short_repr(run)}"
                f"{' and options' * self._has_options}. "
                'Write MLflow(mlflow.start_run()) or MLflow(experiment="name").'
            )
        self._tracking_uri = None if tracking_uri is None else os.fspath(tracking_uri)
        redact(self._tracking_uri or "")  # remembers the URI's password, in case an error quotes the password alone
        self._experiment = experiment
        self._run_name = run_name
        self._tags = redact_mapping({key: str(value) for key, value in (tags or {}).items()})
        self._metrics: list[Any] = []
        self._outbox = Outbox("MLflow")
        self._followed: str | None = None  # the MLflow run that this logger has kept up to date

    def identify(self, run_id: str) -> None:
        self._run_id = run_id

    # MLflow uses `random` for run names and retry delays.
    @rng_state.preserved()
    def open(self, step: int) -> None:
        self._client = self._mlflow.MlflowClient(self._tracking_uri)
        given = self._users_run or self._active_run()
        self._owns_run = given is None
        run = self._own_run() if given is None else self._client.get_run(given)
        self._mlflow_id = run.info.run_id
        self._parameters = run.data.params
        self._taken = set(run.data.metrics)
        self._keys: dict[str, str] = {}
        self._status = "FINISHED"
        if not step:
            self._followed = self._mlflow_id
        # The thread must not draw its retry delays from the generator that training uses.
        self._has_set_jitter = _JITTER not in os.environ
        os.environ.setdefault(_JITTER, "0")
        self._outbox.open(functools.partial(self._client.set_tag, self._mlflow_id, ID_TAG, self._run_id))

    def _active_run(self) -> str | None:
        is_plain = not self._has_options and self._tracking_uri is None
        active = self._mlflow.active_run() if is_plain else None
        return None if active is None else str(active.info.run_id)

    def _own_run(self) -> Any:
        """The run that ``mlflow run`` has started, or the one that is tagged with this run's id, or else a new one."""
        if self._tracking_uri is None and (named := os.environ.get("MLFLOW_RUN_ID")):
            self._client.update_run(named, status="RUNNING", name=self._run_name)
            self._client.log_batch(named, tags=[self._mlflow.entities.RunTag(*tag) for tag in self._tags.items()])
            return self._client.get_run(named)
        experiment = self._experiment_id()
        for run in self._client.search_runs([experiment], f"tags.`{ID_TAG}` = '{self._run_id}'", max_results=1):
            self._client.update_run(run.info.run_id, status="RUNNING")
            return run
        return self._client.create_run(experiment, run_name=self._run_name, tags={**self._tags, ID_TAG: self._run_id})

    def _experiment_id(self) -> str:
        # `mlflow.set_experiment` leaves its choice in MLFLOW_EXPERIMENT_ID.
        chosen = os.environ.get("MLFLOW_EXPERIMENT_ID")
        name = self._experiment or (None if chosen else os.environ.get("MLFLOW_EXPERIMENT_NAME"))
        if name is None:
            return chosen or self._default_experiment()
        if self._client.get_experiment_by_name(name) is None:
            try:
                self._client.create_experiment(name)
            except self._mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run of a sweep came first
                    raise
        return str(self._client.get_experiment_by_name(name).experiment_id)

    def _default_experiment(self) -> str:
        """On Databricks that is the notebook's, and there is none outside a notebook."""
        found = require(
            "mlflow.tracking.default_experiment.registry", "mlflow", "tp.loggers.MLflow"
        ).get_experiment_id()
        is_databricks = str(self._client.tracking_uri).startswith("databricks")
        if is_databricks and found in (None, "0"):
            raise PipelineError("Databricks has no default experiment.", 'Write MLflow(experiment="/Users/you/name").')
        return str(found) if is_databricks else "0"

    def _send(self, method: str, *arguments: Any, **options: Any) -> None:
        self._outbox.add(functools.partial(getattr(self._client, method), self._mlflow_id, *arguments, **options))

    def _catch_up(self, run_folder: Path) -> None:
        """Send the numbers that an earlier process had not sent when it ended."""
        if self._followed == self._mlflow_id or not (run_folder / METRICS).exists():
            return
        self._followed = self._mlflow_id
        logged = collections.defaultdict(list)
        for name, _, step, value in read_metrics(run_folder):
            logged[self._metric_key(name)].append((step, value))
        for key, points in logged.items():
            self._outbox.add(functools.partial(self._send_missing, self._mlflow_id, key, points))

    def _send_missing(self, run: str, key: str, points: list[tuple[int, float]]) -> None:
        known = collections.Counter(metric.step for metric in self._client.get_metric_history(run, key))
        missing = []
        for step, value in points:
            known[step] -= 1
            if known[step] < 0:
                missing.append(self._metric(key, value, step))
        self._client.log_batch(run, metrics=missing)

    def hparams(self, values: Mapping[str, Any]) -> None:
        entities, known = self._mlflow.entities, self._parameters
        texts = {_key(name): encodable(str(value))[:_LONGEST_VALUE] for name, value in values.items()}
        new = [entities.Param(key, text) for key, text in texts.items() if key not in known]
        # MLflow refuses a second value for a parameter.
        changed = {_key(f"changed/{key}"): text for key, text in texts.items() if known.get(key, text) != text}
        self._send("log_batch", params=new, tags=[entities.RunTag(*tag) for tag in changed.items()])

    def scalar(self, name: str, value: float, step: int, epoch: int) -> None:
        self._metrics.append(self._metric(self._metric_key(name), value, step))

    def _metric(self, key: str, value: float, step: int) -> Any:
        return self._mlflow.entities.Metric(key, value, time.time_ns() // 1_000_000, step)

    def _metric_key(self, name: str) -> str:
        """No key may be the folder of another: a file store, which a server may hide, keeps each as a path."""
        if name not in self._keys:
            key = _key(name)
            for other in () if key in self._taken else sorted(self._taken, key=len):
                if key.startswith(f"{other}/"):
                    key = f"{other}.{key.removeprefix(f'{other}/')}"
            if key not in self._taken and any(other.startswith(f"{key}/") for other in self._taken):
                key = f"{key[: _LONGEST_NAME - 1]}_"
            self._keys[name] = key
            self._taken.add(key)
        return self._keys[name]

    def text(self, name: str, value: str, step: int, epoch: int) -> None:
        self._send("log_text", encodable(value), f"text/{_key(name)}/step-{step:08d}.txt")

    def image(self, name: str, value: Tensor, step: int, epoch: int) -> None:
        require("PIL", "images", "Logging an image to MLflow")
        key = re.sub(r"[^\x00-\x7f]", "_", _key(name))  # the keys of images are ASCII
        self._send("log_image", value.permute(1, 2, 0).numpy(), key=key, step=step, synchronous=True)

    def audio(self, name: str, value: tuple[Tensor, int], step: int, epoch: int) -> None:
        def send(run: str = self._mlflow_id) -> None:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"step-{step:08d}.wav")
                path.write_bytes(media.wav(*value))
                self._client.log_artifact(run, str(path), f"audio/{_key(name)}")

        self._outbox.add(send)

    def file(self, path: Path) -> None:
        self._send("log_artifact", str(path))

    def flush(self) -> None:
        metrics, self._metrics = self._metrics, []
        for start in range(0, len(metrics), _BATCH):
            self._send("log_batch", metrics=metrics[start : start + _BATCH])
        self._outbox.report()

    def ended(self, status: Status, reason: str) -> None:
        self._status = _STATUSES[status]
        self._send("set_tag", "torchpipe.ending", encodable(reason)[:_LONGEST_VALUE])

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            if self._has_set_jitter:
                stack.callback(os.environ.pop, _JITTER, None)
            stack.callback(self._outbox.close, is_urgent=self._status == "KILLED")
            if self._owns_run:
                stack.callback(self._send, "set_terminated", self._status)
            self.flush()


def _key(name: str) -> str:
    """``name`` as a valid MLflow key, which allows only some characters and must be a plain relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name)[: _LONGEST_NAME - 1].split("/")
    return "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)[:_LONGEST_NAME]
