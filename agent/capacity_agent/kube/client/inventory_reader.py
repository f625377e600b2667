"""Reads an `Inventory` from the API server. A request that fails is recorded as skipped, and is not an error."""

import asyncio
from collections.abc import Sequence
from urllib.parse import quote, urlencode

from capacity_agent.core.errors import CapacityError
from capacity_agent.core.model.pods import Pod, Workload
from capacity_agent.core.network.routes import NetworkInventory, TargetResolver, parse_service_name, split_address
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.client.errors import DeniedError, NotFoundError
from capacity_agent.kube.objects.inventory import Inventory
from capacity_agent.kube.objects.network_policies import add_network_object
from capacity_agent.kube.objects.schema import decode_object, decode_object_list
from capacity_agent.kube.objects.workloads import get_workload_path

_MAX_CONCURRENT_REQUESTS = 8
_PAGE_SIZE = 500
_NETWORKING_API = "/apis/networking.k8s.io/v1"


def read_inventory(api: KubeClient, inventory: Inventory, *, workers: Sequence[Pod], workloads: set[Workload]) -> None:
    """Add the network objects that affect `workers`, and the owners of `workloads`."""

    async def read_all() -> None:
        async with api:
            await _read_network(api, inventory.network, workers)
            pending = list(workloads)
            await asyncio.gather(*(_read_owners(api, inventory, pending) for _ in range(_MAX_CONCURRENT_REQUESTS)))

    asyncio.run(read_all())


async def _read_owners(api: KubeClient, inventory: Inventory, pending: list[Workload]) -> None:
    while pending:
        workload = pending.pop()
        try:
            inventory.add_owner(
                workload, api.decode_response(decode_object, await api.send("GET", get_workload_path(workload)))
            )
        except NotFoundError:
            continue
        except CapacityError as error:
            inventory.owner_error = f"{workload}: {error}"


async def _read_network(api: KubeClient, network: NetworkInventory, workers: Sequence[Pod]) -> None:
    service_namespaces = _find_service_namespaces(network, workers)
    try:
        await _list_objects(api=api, network=network, kind="NetworkPolicy", path=f"{_NETWORKING_API}/networkpolicies")
    except CapacityError as error:
        target_namespaces = {"kube-system"} | service_namespaces
        namespaces = target_namespaces | {pod.namespace for pod in workers}
        await _list_policies_by_namespace(api, network, sorted(namespaces), cluster_error=error)
    if not network.policies:
        return
    requests = [("Namespace", "/api/v1/namespaces", "Namespaces")]
    for namespace in sorted(service_namespaces):
        path = f"/api/v1/namespaces/{quote(namespace, '')}/services"
        requests.append(("Service", path, f"the Services of namespace {namespace}"))
    for kind, path, description in requests:
        try:
            await _list_objects(api=api, network=network, kind=kind, path=path)
        except CapacityError as error:
            network.skipped.append(f"{description}: {error}")


def _find_service_namespaces(network: NetworkInventory, workers: Sequence[Pod]) -> set[str]:
    """Return the namespaces of the Services through which `workers` reach the registry or a configured nameserver."""
    default_address = TargetResolver(network).default_address
    settings = {((pod.sidecar and pod.sidecar.registry) or default_address, pod.namespace) for pod in workers}
    namespaces = {"kube-system"} if any(network.pods[pod.uid].nameservers for pod in workers) else set()
    for addresses, client_namespace in settings:
        for address in addresses.split(","):
            service_key = parse_service_name(split_address(address)[0], client_namespace)
            service_key = service_key or parse_service_name(split_address(default_address)[0], client_namespace)
            if service_key:
                namespaces.add(service_key[0])
    return namespaces


async def _list_policies_by_namespace(
    api: KubeClient, network: NetworkInventory, namespaces: Sequence[str], *, cluster_error: CapacityError
) -> None:
    for namespace in namespaces:
        path = f"{_NETWORKING_API}/namespaces/{quote(namespace, '')}/networkpolicies"
        try:
            await _list_objects(api=api, network=network, kind="NetworkPolicy", path=path)
        except DeniedError:
            network.unreadable_namespaces.add(namespace)
        except CapacityError:
            network.unreadable_namespaces.update(namespaces)
            break
    if network.unreadable_namespaces:
        names = ", ".join(sorted(network.unreadable_namespaces))
        network.skipped.append(f"the NetworkPolicies of {names}: {cluster_error}")


async def _list_objects(api: KubeClient, network: NetworkInventory, kind: str, *, path: str) -> None:
    query = {"limit": str(_PAGE_SIZE)}
    while True:
        page = api.decode_response(decode_object_list, await api.send("GET", f"{path}?{urlencode(query)}"))
        for raw in page.items or ():
            add_network_object(inventory=network, kind=kind, item=api.decode_response(decode_object, raw), data=raw)
        if not (page.metadata and page.metadata.next):
            return
        query["continue"] = page.metadata.next
