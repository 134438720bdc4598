"""Finds a model's files in a local folder, or downloads them one at a time from the Hugging Face hub."""

import json
import logging
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any

from spd.stages.errors import InputError

log = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
PROBE_SECONDS = 5


@dataclass
class Source:
    name: str  # a folder or a hub id
    revision: str | None = None  # on the hub, a branch or a commit
    adapter: str | None = None  # the same two for a LoRA on top of it
    adapter_revision: str | None = None

    def __post_init__(self) -> None:
        # The cache knows only where a branch or a tag used to point, so the first file is asked of the hub.
        self._may_have_moved = bool(self.revision and not re.fullmatch("[0-9a-f]{40}", self.revision))

    @classmethod
    def of_model(cls, name: str, revision: str | None = None, adapter: str | None = None) -> "Source":
        """Pins a hub model to a commit, so that every rank reads the same one. An adapter's `name` finds its base."""
        source = cls._named(name, revision)
        if source.is_local and revision:
            raise InputError(f"revision= applies to hub models, and {name} is a folder. Leave it out.")
        if source._is_adapter():
            if adapter:
                raise InputError(f"{name} is an adapter, and so is adapter={adapter}. Give a base model as model=.")
            return source._base()._with(source)
        if adapter:
            return source._pinned("config.json")._with(cls._named(adapter))
        if source.is_local and source.find(ADAPTER_CONFIG):
            log.warning("%s holds a model and an adapter. Only adapter=%s would apply the adapter.", name, name)
        return source._pinned("config.json")

    @classmethod
    def _named(cls, name: str, revision: str | None = None) -> "Source":
        folder = Path(name).expanduser()
        return cls(str(folder.resolve()) if folder.is_dir() else name, revision)

    def _pinned(self, filename: str) -> "Source":
        path = self.require(filename)
        return self if self.is_local else Source(self.name, path.parent.name)

    def _with(self, adapter: "Source") -> "Source":
        return replace(self, adapter=adapter.name, adapter_revision=adapter._pinned(ADAPTER_CONFIG).revision)

    def _is_adapter(self) -> bool:
        """Some trainers save the base's config.json beside an adapter, so a folder is told by its weights."""
        if self.is_local:
            return self.has_cached(ADAPTER_CONFIG) and not self._has_weights
        if self.has_cached(ADAPTER_CONFIG) and not self.has_cached("config.json"):
            return True
        return self.find("config.json") is None and self.find(ADAPTER_CONFIG) is not None

    def _base(self) -> "Source":
        config = self.read_json(ADAPTER_CONFIG)
        remedy = f"Give the base as model=, with adapter={self.name}."
        if not (name := config.get("base_model_name_or_path")):
            raise InputError(f"{self.name} is an adapter that does not name its base model. {remedy}")
        try:
            base = self._named(name)
            return (base if base.is_local else Source(name, config.get("revision")))._pinned("config.json")
        except InputError as error:
            raise InputError(
                f"{self.name} is an adapter for {name}, which was not found. {remedy} ({error})"
            ) from error

    @property
    def adapter_source(self) -> "Source":
        assert self.adapter
        return Source(self.adapter, self.adapter_revision)

    @property
    def _has_weights(self) -> bool:
        return any(map(self.has_cached, ("model.safetensors", "model.safetensors.index.json")))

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
            cached = (
                None if self._may_have_moved else try_to_load_from_cache(self.name, filename, revision=self.revision)
            )
            if cached is not None:  # a path, or the cache's note that the file does not exist
                return Path(cached) if isinstance(cached, str) else None
            path = Path(hf_hub_download(self.name, filename, revision=self.revision))
            self._may_have_moved = False
            return path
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
            return self.has_cached("config.json") or self.has_cached(ADAPTER_CONFIG)
        return status is None and (self._has_weights or self.has_cached("adapter_model.safetensors"))

    def require_hub(self, filename: str) -> None:
        """Raises at once if the file is not cached and the hub does not answer. A download would retry for minutes."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        if not self.has_cached(filename):
            with suppress(errors.HfHubHTTPError):  # A refusal is for the download to explain.
                get_hf_file_metadata(hf_hub_url(self.name, filename), timeout=PROBE_SECONDS)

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
        from huggingface_hub import errors, try_to_load_from_cache

        try:
            return isinstance(try_to_load_from_cache(self.name, filename, revision=self.revision), str)
        except errors.HFValidationError:  # It is no hub id, which fetching it will say.
            return False
