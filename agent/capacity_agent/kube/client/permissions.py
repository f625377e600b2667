"""Asks the API server which permissions the caller lacks."""

from collections.abc import Sequence

import msgspec

from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.runtime.task_group import open_task_group

_REVIEW_PATH = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


class Permission(msgspec.Struct, frozen=True):
    """The resourceAttributes of a SelfSubjectAccessReview."""

    verb: str
    resource: str
    group: str = ""
    subresource: str = ""
    namespace: str = ""  # Empty: all namespaces.
    name: str = ""

    def __str__(self) -> str:
        resource = ".".join(filter(None, (self.resource, self.group)))
        path = "/".join(filter(None, (resource, self.subresource, self.name)))
        scope = f"in namespace {self.namespace}" if self.namespace else "cluster-wide"
        return f"{self.verb} {path}" if self.name else f"{self.verb} {path} {scope}"


class _ReviewStatus(msgspec.Struct):
    allowed: bool = False


class _Review(msgspec.Struct):
    status: _ReviewStatus


_decode_review = msgspec.json.Decoder(_Review).decode


async def list_missing_permissions(api: KubeClient, permissions: Sequence[Permission]) -> list[Permission]:
    """Return those of `permissions` that the caller does not have."""

    async def is_allowed(permission: Permission) -> bool:
        response = await api.send("POST", _REVIEW_PATH, {"spec": {"resourceAttributes": permission}})
        return api.decode_response(_decode_review, response).status.allowed

    async with open_task_group() as tasks:
        reviews = {permission: tasks.create_task(is_allowed(permission)) for permission in permissions}
    return [permission for permission, review in reviews.items() if not review.result()]
