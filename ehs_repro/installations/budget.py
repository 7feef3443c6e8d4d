"""Keeps a command that installs many vLLM releases within `--disk-budget`."""

from ..errors import InputError
from . import environments
from .environments import GIGABYTE, install_bytes


class DiskBudget:
    """Frees disk space by removing environments that this command installed, oldest first.

    Environments that existed before the command started are never removed. `full` means that the
    environments include the GPU libraries, and so are larger.
    """

    def __init__(self, gigabytes: float, full: bool = False) -> None:
        self.full = full
        self._bytes = gigabytes * GIGABYTE
        self._installed: list[str] = []

    def check(self, releases: list[str]) -> None:
        """Raise InputError if a release needs more than `--disk-budget` or the free disk space.

        Each release is checked on its own. Releases that are already installed are skipped.
        """
        missing = [release for release in releases if not environments.is_installed(release)]
        for release in missing:
            if self._bytes < (needed := install_bytes(release, self.full)):
                raise InputError(
                    f"vLLM {release} needs up to {needed // GIGABYTE} GB of disk, "
                    f"but --disk-budget is {self._bytes / GIGABYTE:g}. Raise the budget."
                )
            environments.require_room(release, self.full)

    def make_room_for(self, release: str) -> None:
        """Remove environments that this command installed, oldest first, until the release fits.

        The release is then counted as installed by this command, so a later call may remove it.
        """
        if environments.is_installed(release):
            return
        self._installed = [r for r in self._installed if environments.is_installed(r)]
        while self._installed and not self._has_room(release):
            environments.remove(self._installed.pop(0))
            environments.clean_download_caches()
        self._installed.append(release)

    def _has_room(self, release: str) -> bool:
        used = environments.disk_usage(map(environments.path_of, self._installed))
        return min(self._bytes - used, environments.free_bytes()) >= install_bytes(
            release, self.full
        )
