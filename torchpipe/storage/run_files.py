"""The state that a run folder and the Save operators of one run share."""

import secrets
from pathlib import Path

from torchpipe.storage.mirror import Mirror
from torchpipe.storage.uploads import Uploads
from torchpipe.utils.checksums import FrozenChecksums


def new_id() -> str:
    return secrets.token_hex(8)


class RunFiles:
    """The state that a run folder and the Save operators of one run share.

    Attributes:
        run_id: Tells this run's weight files from those of other runs, also after a resume. None until it is needed.
        folder: The local path of the run folder, or None.
        is_mirrored: Whether the run folder is uploaded to a URL.
        saves_frozen: Whether files in the run folder contain frozen parameters.
        frozen: The checksums that replace frozen parameters under ``save_frozen=False``.
        mirrors: The Mirror of each Save that writes to a URL outside the run folder, by that URL.
    """

    def __init__(self) -> None:
        self.run_id: str | None = None
        self.folder: Path | None = None
        self.is_mirrored = False
        self.saves_frozen = True
        self.frozen = FrozenChecksums()
        self.uploads = Uploads()
        self.mirrors: dict[str, Mirror] = {}

    def in_folder(self, path: Path) -> bool:
        """Whether the file ``path`` is inside the run folder."""
        return self.folder is not None and path.parent.resolve().is_relative_to(self.folder.resolve())
