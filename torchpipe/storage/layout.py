"""The names of the files in a run folder."""

import re

MANIFEST = "run.json"  # the command, hyperparameters, package versions and status
PIPELINE = "pipeline.txt"  # the Loop, printed
PARAMETERS = "parameters.csv"
INITIAL_WEIGHTS = "initial_weights.pt"
SOURCE = "source"  # a folder with a copy of the user's code
CHECKPOINTS = "checkpoints"
LOCK = ".lock"
RUN_ID = ".run-id"  # only until a checkpoint holds the id
TEXT_LOG = "log.txt"
METRICS = "metrics.csv"
METRICS_COLUMNS = ("name", "epoch", "step", "value")
EVENT_FILE_TAG = ".torchpipe-"  # in the name of each TensorBoard event file that torchpipe writes

METRIC_LOG = re.compile(rf"{re.escape(METRICS)}|events\..*{re.escape(EVENT_FILE_TAG)}[0-9]+")
"""The logs whose sizes a checkpoint records, and which are truncated to those sizes on resume."""
