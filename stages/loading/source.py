"""Finds a model's files in a local folder, or downloads them one at a time from the Hugging Face hub."""

import json
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from spd.stages.errors import InputError


@dataclass
class Source:
    name: str  # a folder or a hub id
    revision: str | None = None  # on the hub, a branch or a commit

    @classmethod
    def of_model(cls, name: str, revision: str | None = None) -> "Source":
        """Pins a hub model to a commit, so that every rank reads the same one."""
        folder = Path(name).expanduser()
        source = cls(str(folder.resolve()) if folder.is_dir() else name)
        if source.is_local and revision:
            raise InputError(f"revision= applies to hub models, and {name} is a folder. Leave it out.")
        source.revision = revision
        config = source.require("config.json")
        return source if source.is_local else cls(name, config.parent.name)

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    def find(self, filename: str) -> Path | None:
        """Returns the file's path, after downloading it if necessary, or None if the model has no such file."""
        if self.is_local:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        if self.name.startswith(("/", ".", "~")) or Path(self.name).exists():
            raise InputError(f"{self.name} is not a folder. Give a folder that every node has, or a hub id.")
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            cached = try_to_load_from_cache(self.name, filename, revision=self.revision)
            if cached is not None:  # a path, or the cache's note that the file does not exist
                return Path(cached) if isinstance(cached, str) else None
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except (OSError, ValueError, errors.HfHubHTTPError) as error:
            if isinstance(error, errors.LocalEntryNotFoundError) and self._is_absent(error.__cause__):
                return None
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise InputError(
                f"{self.name!r} is not a folder, and its {filename} could not be fetched from the Hugging "
                f"Face hub ({reason}). Check the name and the network; a gated model needs `hf auth login`. "
                "If the cache has the whole model, HF_HUB_OFFLINE=1 uses only that."
            ) from error

    def _is_absent(self, cause: BaseException | None) -> bool:
        """Whether a file that could not be fetched, for this cause, may be taken to be absent.

        A missing chat template or generation_config.json would change the text. So the user must have chosen to be
        offline, or there must be no network at all and the weights, which are fetched last, must be in the cache.
        """
        from huggingface_hub import errors, is_offline_mode

        status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
        if is_offline_mode() or status == HTTPStatus.NOT_FOUND:  # a mirror's 404 lacks the hub's own error code
            return self.has_cached("config.json")
        has_weights = any(map(self.has_cached, ("model.safetensors", "model.safetensors.index.json")))
        return has_weights and status is None

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise InputError(f"{filename} was not found in {self.name}. Check the name, or fetch it again.")
        return path

    def read_json(self, filename: str) -> dict[str, Any]:
        """Returns the parsed file, or an empty dict if the model has no such file."""
        path = self.find(filename)
        try:
            return json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON ({error}). Repair it, or fetch it again.") from error

    def has_cached(self, filename: str) -> bool:
        """Returns whether the file is already on disk. It never contacts the hub."""
        if self.is_local:
            return self.find(filename) is not None
        from huggingface_hub import try_to_load_from_cache

        return isinstance(try_to_load_from_cache(self.name, filename, revision=self.revision), str)
