"""The preflight of a live `audit`: evaluates the cluster as it would be after enforcing, and runs the checks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from capacity_agent.audit.evaluator import SnapshotEvaluator
from capacity_agent.audit.network_audit import BlockedRoute
from capacity_agent.audit.preflight import admission_checks, projection, workload_checks
from capacity_agent.audit.preflight.model import Finding, NodeShare, PreflightReport, WorkloadPrediction
from capacity_agent.audit.preflight.plan import PlannedPod, WorkloadPlan
from capacity_agent.core.errors import InputError
from capacity_agent.core.model.decision import Delivery, Policy
from capacity_agent.core.model.owners import find_owner
from capacity_agent.core.model.pods import Pod
from capacity_agent.core.model.policy_overrides import PolicyOverrides
from capacity_agent.core.model.snapshot import Snapshot
from capacity_agent.core.model.workload_spec import COUNTED_KINDS
from capacity_agent.core.resources.amounts import format_resources
from capacity_agent.core.slots.slot_group import get_group_key
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.client.preflight_reader import read_preflight_inputs
from capacity_agent.kube.client.snapshot_reader import add_slot_inputs
from capacity_agent.kube.objects.injection import AdmittedPod, predict_admitted_pod
from capacity_agent.kube.objects.inventory import Inventory
from capacity_agent.kube.objects.preflight_inputs import PreflightInputs


class Preflight:
    """Predicts the result of enforcing. `container` and `overrides` come from the command's flags."""

    def __init__(
        self, api: KubeClient, snapshot: Snapshot, inventory: Inventory, *, container: str, overrides: PolicyOverrides
    ) -> None:
        self._api = api
        self._snapshot = snapshot
        self._inventory = inventory
        self._container = container
        self._overrides = overrides
        self._registry_pod = projection.find_registry_pod(snapshot, inventory.pod_labels)
        self._registry_nodes = [] if self._registry_pod else projection.list_registry_nodes(snapshot)
        self._inputs = PreflightInputs()
        self._admitted_pods: dict[str, AdmittedPod] = {}  # by the UID of the pod that each replaces

    def build_report(self, workers: Sequence[Pod], blocked_routes: Sequence[BlockedRoute]) -> PreflightReport:
        """Return the prediction for the case that all `workers` enforce. They are scheduled, and lack a limit."""
        workers = [pod for pod in workers if not pod.terminating]
        if not workers:
            return PreflightReport()
        self._predict_admission(workers)
        workers = [pod for pod in workers if pod.uid in self._admitted_pods or projection.is_enforced(pod)]
        projected = self._project_snapshot()
        with_registry = projection.add_registry_pods(projected, self._registry_nodes)
        has_one_registry_node = len(self._registry_nodes) == 1
        plans = self._build_plans(with_registry if has_one_registry_node else projected, workers)
        registry_shares = {} if has_one_registry_node else self._compute_registry_shares(with_registry, plans)
        findings = self._collect_findings(plans, blocked_routes)
        predictions = [_build_prediction(plan, findings[plan], registry_shares.get(plan)) for plan in plans]
        predictions.sort(key=lambda entry: (not entry.findings, entry.namespace, entry.name, entry.kind))
        return PreflightReport(predictions, list(self._list_assumptions()), self._inputs.skipped)

    def _predict_admission(self, workers: Sequence[Pod]) -> None:
        """Read the inputs, and predict the replacement of each of `workers` that does not enforce yet."""
        samples = projection.select_sample_pods(pod for pod in workers if not projection.is_enforced(pod))
        distinct_samples = {pod.uid: pod for pod in samples.values()}
        self._inputs = inputs = read_preflight_inputs(
            self._api,
            namespaces=sorted({pod.namespace for pod in workers}),
            sample_pods=[*distinct_samples.values(), *filter(None, [self._registry_pod])],
        )
        admitted_samples = {}
        for uid in distinct_samples.keys() & inputs.manifests.keys():
            pod = distinct_samples[uid]
            try:
                admitted_samples[uid] = predict_admitted_pod(
                    pod,
                    inputs.manifests[uid],
                    policies=inputs.namespaces[pod.namespace],
                    sidecar_requests=inputs.sidecar_requests,
                    container_flag=self._container,
                )
            except InputError as error:
                inputs.skipped.append(f"the workload of pod {pod.namespaced_name}: {error}")
        self._admitted_pods = {
            uid: admitted_samples[sample.uid] for uid, sample in samples.items() if sample.uid in admitted_samples
        }

    def _project_snapshot(self) -> Snapshot:
        new_pods = {
            uid: projection.build_enforcing_pod(self._snapshot.pods[uid], admitted, self._overrides)
            for uid, admitted in self._admitted_pods.items()
        }
        registry_manifest = self._inputs.manifests.get(self._registry_pod.uid) if self._registry_pod else None
        selectors = projection.parse_registry_selectors(registry_manifest)
        projected = projection.project_snapshot(
            self._snapshot, new_pods, labels=self._inventory.pod_labels, selectors=selectors
        )
        add_slot_inputs(self._api, projected, list(new_pods.values()))
        workloads = {pod.workload for pod in new_pods.values() if pod.workload and pod.workload.kind in COUNTED_KINDS}
        if unread_names := sorted(map(str, workloads - projected.workload_specs.keys())):
            self._inputs.skipped.append(
                f"the spec of {', '.join(unread_names)}: it could not be read, so its pods were counted, and the "
                "default strategy assumed"
            )
        return projected

    def _build_evaluator(self, snapshot: Snapshot) -> SnapshotEvaluator:
        """The new pods have the flags in their sidecars' settings, and the others keep their shares."""
        return SnapshotEvaluator(snapshot, Policy(), self._container)

    def _build_plans(self, projected: Snapshot, workers: Sequence[Pod]) -> list[WorkloadPlan]:
        evaluator = self._build_evaluator(projected)
        groups = defaultdict(list)
        for evaluation in evaluator.evaluate_pods(projected.pods[pod.uid] for pod in workers):
            pod = projected.pods[evaluation.identity.key]
            assert pod.sidecar is not None
            planned_pod = PlannedPod(
                current=self._snapshot.pods[pod.uid],
                admitted=self._admitted_pods.get(pod.uid),
                policy=pod.sidecar.policy,
                decision=evaluation.decision,
            )
            groups[pod.namespace, get_group_key(planned_pod.current)].append(planned_pod)
        plans = []
        for (namespace, (workload, _)), pods in groups.items():
            spec = projected.workload_specs.get(workload) if workload else None
            slots = evaluator.get_namespace_slots(namespace)
            plans.append(WorkloadPlan(pods, slots, required_surge=spec.required_surge if spec else 0))
        return plans

    def _compute_registry_shares(
        self, with_registry: Snapshot, plans: Sequence[WorkloadPlan]
    ) -> dict[WorkloadPlan, NodeShare]:
        """Return the smallest share that each of `plans` would have on a node that also runs the registry."""
        registry_nodes = set(self._registry_nodes)
        plans_by_uid = {}
        for plan in plans:
            candidates = [pod for pod, _ in plan.replacements if pod.share and pod.current.node in registry_nodes]
            if candidates:
                plans_by_uid[min(candidates, key=lambda pod: pod.share or ()).current.uid] = plan
        shares = {}
        evaluator = self._build_evaluator(with_registry)
        for evaluation in evaluator.evaluate_pods(with_registry.pods[uid] for uid in plans_by_uid):
            resources = evaluation.decision.resources
            if resources and resources.cpu.value and resources.memory.value:
                share = NodeShare(evaluation.identity.node, resources.cpu.value, resources.memory.value)
                shares[plans_by_uid[evaluation.identity.key]] = share
        return shares

    def _collect_findings(
        self, plans: Sequence[WorkloadPlan], blocked_routes: Sequence[BlockedRoute]
    ) -> dict[WorkloadPlan, list[Finding]]:
        findings: dict[WorkloadPlan, list[Finding]] = {plan: [] for plan in plans}
        plans_by_namespace = defaultdict(list)
        for plan in plans:
            plans_by_namespace[plan.namespace].append(plan)
        for namespace, namespace_plans in plans_by_namespace.items():
            try:
                for plan, finding in self._check_namespace(namespace_plans, blocked_routes):
                    findings[plan].append(finding)
            except InputError as error:  # A quota, a LimitRange or a metric has a quantity that is out of range.
                self._inputs.skipped.append(f"the remaining checks of namespace {namespace}: {error}")
        return findings

    def _check_namespace(
        self, plans: Sequence[WorkloadPlan], blocked_routes: Sequence[BlockedRoute]
    ) -> Iterator[tuple[WorkloadPlan, Finding]]:
        for plan in plans:
            yield from ((plan, finding) for finding in self._check_workload(plan, blocked_routes))
        for quota in self._inputs.namespaces[plans[0].namespace].quotas:
            yield from admission_checks.check_quota(plans, quota)

    def _check_workload(self, plan: WorkloadPlan, blocked_routes: Sequence[BlockedRoute]) -> Iterator[Finding]:
        policies = self._inputs.namespaces[plan.namespace]
        owner = find_owner(plan.pods[0].current, self._inventory.owners)
        yield from workload_checks.check_injection(plan, self._inputs)
        yield from workload_checks.check_resize(plan, self._inputs)
        yield from workload_checks.check_network(plan, blocked_routes)
        yield from workload_checks.check_share(plan)
        yield from workload_checks.check_autoscalers(plan, policies.autoscalers, owner=owner)
        yield from workload_checks.check_memory_usage(plan, policies.pod_metrics)
        for limit_range in policies.limit_ranges:
            yield from admission_checks.check_limit_range(plan, limit_range)

    def _list_assumptions(self) -> Iterator[str]:
        if any(self._snapshot.pods[uid].sidecar is None for uid in self._admitted_pods):
            requests = self._inputs.sidecar_requests
            requests_text = f"{requests['cpu']} CPU and {requests['memory']} memory"
            yield f"each pod gets a sidecar, which by default requests {requests_text}"
        if self._admitted_pods and self._registry_nodes:
            node_names = self._registry_nodes
            location = node_names[0] if len(node_names) == 1 else "a node that the scheduler chooses"
            requests_text = format_resources(projection.REGISTRY_REQUESTS)
            yield f"the capacity registry is not running yet, and will request {requests_text} on {location}"


def _build_prediction(
    plan: WorkloadPlan, findings: list[Finding], share_beside_registry: NodeShare | None
) -> WorkloadPrediction:
    pods = [pod for pod, _ in plan.replacements] or plan.pods
    return WorkloadPrediction(
        namespace=plan.namespace,
        kind=plan.workload.kind if plan.workload else "",
        name=plan.workload.name if plan.workload else "",
        enforced=not plan.replacements,
        delivery=Delivery.LIMITS if any(pods[0].policy.set_limits) else Delivery.FILES,
        slot_count=plan.slot_count or None,
        slot_count_origin=plan.group.derivation if plan.group and plan.replacements else "",
        shares=sorted({NodeShare(pod.current.node, *pod.share) for pod in plan.pods if pod.share}),
        share_beside_registry=share_beside_registry,
        findings=findings,
    )
