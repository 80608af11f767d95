"""Where files wait on this node until they are uploaded."""

import hashlib
import os
import tempfile
from pathlib import Path

from megamm.storage.remote_path import RemotePath


def scratch_for(destination: RemotePath, writer: int | str) -> Path:
    """The name is the same in each run, so that the next one clears what a killed one has left."""
    name = hashlib.sha256(str(destination).encode()).hexdigest()[:16]
    return Path(tempfile.gettempdir()) / f"megamm-{os.getuid()}-{name}-{writer}"
