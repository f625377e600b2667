"""The extra contents of the export directory, with which a part of it replaces a pod's own downward API volume."""

import os
from collections.abc import Sequence
from contextlib import suppress

from capacity_agent.core.model.export_files import ExportFile, get_parent_directories
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.sidecar.output.atomic_directory import SymbolicLink


class ExportLayout:
    """The limit files of --export-files, and links to the other files of the volumes under --export-originals."""

    def __init__(self, *, files: Sequence[ExportFile], originals_directory: str) -> None:
        self._files = files
        self._originals_directory = os.path.abspath(originals_directory) if originals_directory else ""
        self._directories = {directory for file in files for directory in get_parent_directories(file.path)}
        self._exported_paths = self._directories | {file.path for file in files}

    def build_limit_files(self, capacity: ResourcePair[int]) -> dict[str, bytes]:
        """Return the content of each limit file. As the kubelet does, round the quotient up; never write 0."""
        return {file.path: b"%d" % max(1, -(-capacity[file.resource] // file.divisor)) for file in self._files}

    def find_links(self) -> dict[str, SymbolicLink]:
        """Return a link to each original entry that no limit file replaces, so that the kubelet's updates apply."""
        if not self._originals_directory:
            return {}
        paths = {path for directory in self._directories for path in self._list_originals(directory)}
        return {path: SymbolicLink(f"{self._originals_directory}/{path}") for path in paths - self._exported_paths}

    def _list_originals(self, directory: str) -> list[str]:
        # A volume that has only limit files is not mounted in the sidecar. Names like ..data are the kubelet's own.
        with suppress(FileNotFoundError):
            names = os.listdir(f"{self._originals_directory}/{directory}")
            return [f"{directory}/{name}" for name in names if not name.startswith("..")]
        return []
