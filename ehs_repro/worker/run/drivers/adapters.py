"""Saves the LoRA adapters that a case's requests name, and tracks which ones vLLM has loaded."""

from pathlib import Path
from typing import NamedTuple

from ....cases import Adapter
from ...compat.requests import LoadedAdapter
from ...models.base import Model


class _Load(NamedTuple):
    folder: str
    weights: str
    replacements: int
    """The value of `Adapters._replacements` when the adapter was loaded."""


class Adapters:
    """The adapters of one engine, whose files are in subfolders of `folder`.

    vLLM may read an adapter's folder again at any time. So a request can only be sent while both
    the loaded adapter and its folder hold the request's weights.
    """

    def __init__(self, model: Model, folder: Path) -> None:
        self._model, self._folder = model, folder
        self._saved: dict[str, str] = {}
        """For each subfolder, the seed of the weights in it."""
        self._loaded: dict[str, _Load] = {}
        self._replacements = 0

    def is_ready(self, adapter: Adapter) -> bool:
        """Return True if a request can use `adapter` without loading it."""
        folder, load = _folder_of(adapter), self._loaded.get(adapter.name)
        is_loaded = load is not None and (load.folder, load.weights) == (folder, adapter.weights)
        return is_loaded and self._saved[folder] == adapter.weights

    def would_replace(self, adapter: Adapter) -> bool:
        """Return True if loading `adapter` would change weights that other requests may be using.

        Those requests must finish first, or their correct output would be undefined.
        """
        is_in_use = adapter.name in self._loaded or _folder_of(adapter) in self._saved
        return is_in_use and not self.is_ready(adapter)

    def save(self, adapter: Adapter) -> bool:
        """Write the adapter's files, for the caller to load. Return True if its name is in use."""
        folder, has_name = _folder_of(adapter), adapter.name in self._loaded
        self._replacements += self.would_replace(adapter)
        self._model.save_adapter(adapter.weights, self._folder / folder)
        self._saved[folder] = adapter.weights
        self._loaded[adapter.name] = _Load(folder, adapter.weights, self._replacements)
        return has_name

    def as_loaded(self, adapter: Adapter) -> LoadedAdapter:
        number = 1 + [*self._loaded].index(adapter.name)
        return LoadedAdapter(adapter.name, number, self._folder / _folder_of(adapter))

    def load_number(self, adapter: Adapter | None) -> int:
        """Return how many times weights had been replaced when `adapter` was last loaded."""
        return self._loaded[adapter.name].replacements if adapter else 0


def _folder_of(adapter: Adapter) -> str:
    return adapter.folder or adapter.name
