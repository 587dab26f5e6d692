"""How the run folders and the pickled RunDirs of earlier releases differ from today's."""

import re
from collections.abc import Mapping

HOST_NAME = re.compile(r"(?<=tfevents\.[0-9]{10})\..*(?=\.torchpipe-)")
"""The host name that event files had in their names up to layout 2. The files are not renamed."""

DEFAULT_FILES = ("pipeline.txt", "parameters.csv", "initial_weights.pt", "source")
"""The files that torchpipe wrote to a folder whose ``run.json`` does not list them."""

RUN_DIR_DEFAULTS = {"_url": None, "allow_changes": False, "start_from": None, "save_frozen": True}
"""The attributes that an old pickle of a RunDir lacks."""


def without_host_names(log_sizes: Mapping[str, int]) -> dict[str, int]:
    """The log sizes in a checkpoint, under file names that contain no host name."""
    return {HOST_NAME.sub("", name): size for name, size in log_sizes.items()}
