"""The files that deliver the capacity to the worker."""

import msgspec

from capacity_agent.core.resources.amounts import RESOURCE_NAMES, RESOURCE_UNITS, RESOURCES, UNSET, ResourcePair
from capacity_agent.sidecar.output.env_file import build_env_file


def build_export_files(
    capacity: ResourcePair[int], sources: ResourcePair[str | None], node_wide: ResourcePair[int | None] = UNSET
) -> dict[str, bytes]:
    """Return the content of each standard export file, keyed by name."""
    # Most programs read 0 as "no limit", so each value is at least 1.
    values = ResourcePair(max(1, capacity.cpu), max(1, capacity.memory))
    document = {
        RESOURCE_NAMES[resource]: {
            "value": values[resource],
            "unit": RESOURCE_UNITS[resource],
            "source": sources[resource],
        }
        for resource in RESOURCES
    }
    return {
        "cpu_milli": b"%d" % values.cpu,
        "memory_bytes": b"%d" % values.memory,
        "capacity.env": build_env_file(values, node_wide).encode(),
        "capacity.json": msgspec.json.encode(document) + b"\n",
    }
