"""The MLflow logger."""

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
from torchpipe.storage.files import PathLike, encodable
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
_DEFAULT_EXPERIMENT = "0"
_LONGEST_NAME = 250
_LONGEST_VALUE = 6000


class MLflow(Logger):
    """Log to MLflow. It needs the extra ``mlflow``.

    A run is started when the Loop runs, on rank 0 only, and gets its final status when ``run()`` returns. A later
    ``run()`` continues the same MLflow run, and so does a process that resumes from the run folder.

    Args:
        run: A run from ``mlflow.start_run``, or its id. It is left open. With no arguments, the active run if any.
        tracking_uri: A server or a store, such as ``"sqlite:///mlflow.db"``. By default, MLflow's own setting.
        experiment: The experiment's name; it is created if necessary. By default, MLflow's own setting.
        run_name: The name of a new run.
        tags: The tags of a new run.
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

    def identify(self, run_id: str) -> None:
        self._run_id = run_id

    # MLflow uses `random` for run names and retry delays, so each call to its client preserves the RNG state.
    @rng_state.preserved()
    def open(self, step: int) -> None:
        self._client = self._mlflow.MlflowClient(self._tracking_uri)
        given = self._users_run or self._active_run()
        self._owns_run = given is None
        run = self._own_run() if given is None else self._client.get_run(given)
        self._mlflow_id = run.info.run_id
        self._parameters = run.data.params
        self._status = "FINISHED"

    def _active_run(self) -> str | None:
        is_plain = not self._has_options and self._tracking_uri is None
        active = self._mlflow.active_run() if is_plain else None
        return None if active is None else str(active.info.run_id)

    def _own_run(self) -> Any:
        """The MLflow run that is tagged with this run's id, or else a new one."""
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
            return chosen or _DEFAULT_EXPERIMENT
        if self._client.get_experiment_by_name(name) is None:
            try:
                self._client.create_experiment(name)
            except self._mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run of a sweep came first
                    raise
        return str(self._client.get_experiment_by_name(name).experiment_id)

    @rng_state.preserved()
    def hparams(self, values: Mapping[str, Any]) -> None:
        entities, known = self._mlflow.entities, self._parameters
        texts = {_key(name): encodable(str(value))[:_LONGEST_VALUE] for name, value in values.items()}
        new = [entities.Param(key, text) for key, text in texts.items() if key not in known]
        # MLflow refuses a second value for a parameter.
        changed = {_key(f"changed/{key}"): text for key, text in texts.items() if known.get(key, text) != text}
        self._client.log_batch(self._mlflow_id, params=new, tags=[entities.RunTag(*tag) for tag in changed.items()])

    def scalar(self, name: str, value: float, step: int, epoch: int) -> None:
        self._metrics.append(self._mlflow.entities.Metric(_key(name), value, time.time_ns() // 1_000_000, step))

    @rng_state.preserved()
    def text(self, name: str, value: str, step: int, epoch: int) -> None:
        self._client.log_text(self._mlflow_id, encodable(value), f"text/{_key(name)}/step-{step:08d}.txt")

    @rng_state.preserved()
    def image(self, name: str, value: Tensor, step: int, epoch: int) -> None:
        require("PIL", "images", "Logging an image to MLflow")
        key = re.sub(r"[^\x00-\x7f]", "_", _key(name))  # the keys of images are ASCII
        self._client.log_image(self._mlflow_id, value.permute(1, 2, 0).numpy(), key=key, step=step, synchronous=True)

    @rng_state.preserved()
    def audio(self, name: str, value: tuple[Tensor, int], step: int, epoch: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"step-{step:08d}.wav")
            path.write_bytes(media.wav(*value))
            self._client.log_artifact(self._mlflow_id, str(path), f"audio/{_key(name)}")

    @rng_state.preserved()
    def file(self, path: Path) -> None:
        self._client.log_artifact(self._mlflow_id, str(path))

    @rng_state.preserved()
    def flush(self) -> None:
        metrics, self._metrics = self._metrics, []
        if metrics:
            self._client.log_batch(self._mlflow_id, metrics=metrics)

    @rng_state.preserved()
    def ended(self, status: Status, reason: str) -> None:
        self._status = _STATUSES[status]
        self._client.set_tag(self._mlflow_id, "torchpipe.ending", encodable(reason)[:_LONGEST_VALUE])

    @rng_state.preserved()
    def close(self) -> None:
        try:
            self.flush()
        finally:
            if self._owns_run:
                self._client.set_terminated(self._mlflow_id, self._status)


def _key(name: str) -> str:
    """``name`` as a valid MLflow key, which allows only some characters and must be a plain relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name)[: _LONGEST_NAME - 1].split("/")
    return "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)[:_LONGEST_NAME]
