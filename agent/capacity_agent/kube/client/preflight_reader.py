"""Reads `PreflightInputs` from the API server. A request that fails is recorded as skipped, and is not an error."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from urllib.parse import quote, urlencode

import msgspec

from capacity_agent.core.errors import CapacityError
from capacity_agent.core.model.pods import Pod
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.client.errors import NotFoundError
from capacity_agent.kube.objects.namespace_policies import (
    Autoscaler,
    LimitRange,
    Namespace,
    NamespacePolicies,
    PodMetrics,
    ResourceQuota,
)
from capacity_agent.kube.objects.preflight_inputs import PreflightInputs
from capacity_agent.kube.objects.schema import Fields, decode_object_list

_MAX_CONCURRENT_REQUESTS = 8
_PAGE_SIZE = 500
_MAX_NAMED_SUBJECTS = 10
_INJECTION_APIS = ("/apis/admissionregistration.k8s.io/v1", "/apis/admissionregistration.k8s.io/v1beta1")
_METRICS_API = "/apis/metrics.k8s.io/v1beta1"


class _Version(Fields, frozen=True):
    minor: str
    emulation_minor: str = ""


class _NamedEntry(Fields, frozen=True):
    name: str
    expression: str = ""


class _ResourceList(Fields, frozen=True):
    resources: tuple[_NamedEntry, ...] = ()


class _PolicySpec(Fields, frozen=True):
    variables: tuple[_NamedEntry, ...] = ()


class _Policy(Fields, frozen=True):
    spec: _PolicySpec


def read_preflight_inputs(api: KubeClient, *, namespaces: Sequence[str], sample_pods: Sequence[Pod]) -> PreflightInputs:
    """Read the cluster's features, the policies of `namespaces`, and the manifests of `sample_pods`."""
    return asyncio.run(_PreflightReader(api).read_inputs(namespaces, sample_pods))


class _PreflightReader:
    def __init__(self, api: KubeClient) -> None:
        self._api = api
        self._inputs = PreflightInputs()
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)
        self._errors: dict[str, dict[str, str]] = defaultdict(dict)  # by description and subject

    async def read_inputs(self, namespaces: Sequence[str], sample_pods: Sequence[Pod]) -> PreflightInputs:
        self._inputs.namespaces = {namespace: NamespacePolicies() for namespace in namespaces}
        namespace_readers = {
            "the annotations of namespace": self._read_annotations,
            "the LimitRanges of namespace": self._read_limit_ranges,
            "the ResourceQuotas of namespace": self._read_quotas,
            "the HorizontalPodAutoscalers of namespace": self._read_autoscalers,
            "the memory usage in namespace": self._read_pod_metrics,
        }
        async with self._api:
            await asyncio.gather(
                self._run_reader(self._read_version, "the version of", "Kubernetes"),
                self._run_reader(self._read_resize_support, "the support for", "resizing"),
                self._run_reader(self._read_injection, "the settings of", "injection"),
                *(
                    self._run_reader(partial(read, namespace), description, namespace)
                    for description, read in namespace_readers.items()
                    for namespace in namespaces
                ),
                *(
                    self._run_reader(partial(self._read_manifest, pod), "the workload of pod", pod.namespaced_name)
                    for pod in sample_pods
                ),
            )
        self._inputs.skipped = [_format_skipped(*entry) for entry in sorted(self._errors.items())]
        return self._inputs

    async def _run_reader(self, read: Callable[[], Awaitable[None]], description: str, subject: str) -> None:
        async with self._semaphore:
            try:
                await read()
            except CapacityError as error:
                self._errors[description][subject] = str(error)

    def _decode[T](self, data: bytes | msgspec.Raw, object_type: type[T]) -> T:
        return self._api.decode_response(msgspec.json.Decoder(object_type).decode, data)

    async def _get_object[T](self, path: str, object_type: type[T]) -> T:
        return self._decode(await self._api.send("GET", path), object_type)

    async def _list_raw_objects(self, path: str, field_selector: str = "") -> list[msgspec.Raw]:
        query = {"limit": str(_PAGE_SIZE), "fieldSelector": field_selector}
        items: list[msgspec.Raw] = []
        while True:
            response = await self._api.send("GET", f"{path}?{urlencode(query)}")
            page = self._api.decode_response(decode_object_list, response)
            items += page.items or ()
            if not (page.metadata and page.metadata.next):
                return items
            query["continue"] = page.metadata.next

    async def _list_objects[T](self, path: str, object_type: type[T]) -> list[T]:
        return [self._decode(raw, object_type) for raw in await self._list_raw_objects(path)]

    async def _is_served(self, api_path: str, resource_name: str) -> bool:
        try:
            resource_list = await self._get_object(api_path, _ResourceList)
        except NotFoundError:
            return False
        return any(resource.name == resource_name for resource in resource_list.resources)

    async def _read_version(self) -> None:
        version = await self._get_object("/version", _Version)
        match = re.match(r"[0-9]{1,4}", version.emulation_minor or version.minor)  # Some providers append a "+".
        if match is None:
            raise self._api.build_malformed_error("/version has no minor version")
        self._inputs.minor_version = int(match[0])

    async def _read_resize_support(self) -> None:
        self._inputs.supports_resize = await self._is_served("/api/v1", "pods/resize")

    async def _read_injection(self) -> None:
        for api_path in _INJECTION_APIS:
            if await self._is_served(api_path, "mutatingadmissionpolicies"):
                self._inputs.supports_injection = True
                with suppress(NotFoundError):  # It is not installed yet.
                    await self._read_sidecar_requests(api_path)
                return
        self._inputs.supports_injection = False

    async def _read_sidecar_requests(self, api_path: str) -> None:
        policy = await self._get_object(f"{api_path}/mutatingadmissionpolicies/capacity-agent-inject", _Policy)
        for variable in policy.spec.variables:
            if variable.name == "sidecarSize":
                sizes = self._decode(variable.expression.encode(), dict[str, object])
                requests = {name: str(size) for name, size in sizes.items()}
                self._inputs.sidecar_requests = {**self._inputs.sidecar_requests, **requests}

    async def _read_annotations(self, namespace: str) -> None:
        item = await self._get_object(f"/api/v1/namespaces/{quote(namespace, '')}", Namespace)
        self._inputs.namespaces[namespace].annotations = item.metadata.annotations

    async def _read_limit_ranges(self, namespace: str) -> None:
        path = _build_path("/api/v1", namespace, "limitranges")
        self._inputs.namespaces[namespace].limit_ranges = await self._list_objects(path, LimitRange)

    async def _read_quotas(self, namespace: str) -> None:
        path = _build_path("/api/v1", namespace, "resourcequotas")
        self._inputs.namespaces[namespace].quotas = await self._list_objects(path, ResourceQuota)

    async def _read_autoscalers(self, namespace: str) -> None:
        path = _build_path("/apis/autoscaling/v2", namespace, "horizontalpodautoscalers")
        self._inputs.namespaces[namespace].autoscalers = await self._list_objects(path, Autoscaler)

    async def _read_pod_metrics(self, namespace: str) -> None:
        try:
            items = await self._list_objects(_build_path(_METRICS_API, namespace, "pods"), PodMetrics)
        except NotFoundError:
            raise CapacityError("the cluster does not serve the metrics API, metrics.k8s.io") from None
        self._inputs.namespaces[namespace].pod_metrics = {item.metadata.name: item for item in items}

    async def _read_manifest(self, pod: Pod) -> None:
        """Read `pod` with `list`, which is the only permission on pods that `audit` requires."""
        path = _build_path("/api/v1", pod.namespace, "pods")
        items = await self._list_raw_objects(path, f"metadata.name={pod.name}")
        if not items:
            raise CapacityError("the pod was deleted during the audit")
        self._inputs.manifests[pod.uid] = bytes(items[0])


def _build_path(api_path: str, namespace: str, resource_name: str) -> str:
    return f"{api_path}/namespaces/{quote(namespace, '')}/{resource_name}"


def _format_skipped(description: str, errors: dict[str, str]) -> str:
    """Return one message for `errors`, which has the error of each subject. Only the first error is quoted."""
    subjects = sorted(errors)
    names = ", ".join(subjects[:_MAX_NAMED_SUBJECTS])
    if len(subjects) > _MAX_NAMED_SUBJECTS:
        names += f" and {len(subjects) - _MAX_NAMED_SUBJECTS:,} more"
    return f"{description} {names}: {errors[subjects[0]]}"
