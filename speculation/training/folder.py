"""The working folder from which a training resumes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from spd.speculation.training.files import locked, write_whole
from spd.stages.errors import InputError

WORK_VERSION = 1
SAVE_SECONDS = 60


@contextmanager
def claim(folder: Path, identity: dict[str, Any]) -> Iterator[Path]:
    """Locks and yields `folder`/work.

    The folder must be new or belong to a training with the same `identity`, and no other process may be using it.
    """
    work = folder / "work"
    identity = {"version": WORK_VERSION} | identity
    record = work / "corpus.json"
    if record.exists():
        earlier = json.loads(record.read_text())
        if changed := [name for name, value in identity.items() if earlier.get(name) != value]:
            raise InputError(
                f"{work} holds text that was written with another {', '.join(changed)}. "
                "Go back to the earlier settings to resume, or choose a new output."
            )
    elif folder.exists() and (not folder.is_dir() or any(path != work for path in folder.iterdir())):
        raise InputError(f"output={folder} exists, and is not a training run's folder. Choose a new one.")
    else:
        work.mkdir(parents=True, exist_ok=True)
        write_whole(record, lambda partial: partial.write_text(json.dumps(identity)))
    with locked(record, f"Another training is writing to {folder}. Wait, or choose another output."):
        yield work
