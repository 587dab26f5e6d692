"""What all that writes files in one run shares."""

import secrets
from pathlib import Path

from torchpipe.storage.remote import Mirror
from torchpipe.storage.uploads import Uploads
from torchpipe.utils.checksums import Frozen

MANIFEST = "run.json"
TABLE = "metrics.csv"


def new_mark() -> str:
    return secrets.token_hex(8)


class RunFiles:
    """The part of a run that its folder and its Saves have in common.

    Attributes:
        mark: Tells this run's weight files from another's, across restarts. None until that is needed or known.
        folder: The run folder on this machine.
        is_mirrored: That folder is sent to a URL.
        saves_frozen: Files in that folder hold frozen parameters.
        mirrors: Those of the Saves to a URL, by URL.
    """

    def __init__(self) -> None:
        self.mark: str | None = None
        self.folder: Path | None = None
        self.is_mirrored = False
        self.saves_frozen = True
        self.frozen = Frozen()
        self.uploads = Uploads()
        self.mirrors: dict[str, Mirror] = {}

    def in_folder(self, path: Path) -> bool:
        return self.folder is not None and path.parent.resolve().is_relative_to(self.folder.resolve())
