"""Defers unused imports. Imports are most of the sidecar's start time, which delays every worker."""

import sys
from importlib import import_module

# The packages on the start path. Their modules import nothing for its side effects, except the generated ones.
_LAZY_IMPORTERS = ("capacity_agent", "google.protobuf", "grpc", "msgspec")


def skip_unused_imports() -> None:
    """Make the imports of _LAZY_IMPORTERS and of the standard library lazy, and import asyncio without ssl."""
    sys.set_lazy_imports_filter(_may_be_lazy)
    sys.set_lazy_imports("all")
    # asyncio loads ssl if it can, and with it a second TLS library beside gRPC's. An exporter can still import it.
    if "ssl" not in sys.modules:
        sys.modules["ssl"] = None  # type: ignore[assignment]
        import_module("asyncio")
        del sys.modules["ssl"]


def _may_be_lazy(importer: str | None, imported: str, _names: tuple[str, ...] | None) -> bool:
    """Return whether an import may be lazy.

    Python also calls this for each explicit `lazy import`, so it must return True for every project module.
    """
    if importer is not None and importer.startswith(_LAZY_IMPORTERS) and "_pb2" not in importer:
        return True
    return imported.partition(".")[0] in sys.stdlib_module_names
