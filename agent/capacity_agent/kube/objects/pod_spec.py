"""The parts of a pod's spec that are decoded on demand: environment variables, volume mounts and downward API items."""

from capacity_agent.kube.objects.schema import Fields


class ResourceFieldRef(Fields, frozen=True):
    """A downward API reference to a container's request or limit."""

    container_name: str = ""
    resource: str = ""


class _FieldRef(Fields, frozen=True):
    field_path: str = ""


class DownwardSource(Fields, frozen=True):
    """The valueFrom of an environment variable, or an item of a downward API volume."""

    resource_field_ref: ResourceFieldRef | None = None
    field_ref: _FieldRef | None = None
    path: str = ""


class EnvVar(Fields, frozen=True):
    """An environment variable of a container."""

    name: str = ""
    value: str | None = None
    value_from: DownwardSource | None = None


class VolumeMount(Fields, frozen=True):
    """A volume mount of a container."""

    name: str = ""
    mount_path: str = ""
    sub_path: str = ""
