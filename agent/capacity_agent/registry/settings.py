"""The registry's configuration."""

from msgspec import Struct

from capacity_agent.core.model.selector import Selector


class ClusterSettings(Struct, frozen=True):
    """The settings that apply only when the registry watches a cluster."""

    kubeconfig: str | None  # None: the pod's own service account
    context: str | None
    selectors: tuple[Selector, ...]
    watch_seconds: int
    audience: str
    publish_ca: str
    tls_secret: str
    tls_lifetime: float
    replace: bool = True  # whether to replace pods that have no free slot on their node


class Settings(Struct, frozen=True):
    """The registry's settings. `cluster` is None outside Kubernetes."""

    listen: str
    health_listen: str = ""
    cluster: ClusterSettings | None = None
    tls_cert: str = ""
    tls_key: str = ""
    client_ca: str = ""
    worker_token_file: str = ""
    operator_token_file: str = ""
    operator_names: tuple[str, ...] = ()
    grace_seconds: float = 30

    @property
    def has_file_credentials(self) -> bool:
        """Whether callers authenticate with token files or client certificates."""
        return bool(self.client_ca or self.worker_token_file or self.operator_token_file)
