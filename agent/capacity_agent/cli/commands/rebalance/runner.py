"""Applies a rebalance plan: records the counts, then watches the cluster and takes the planner's steps."""

import asyncio
import time
from collections.abc import Iterable
from enum import StrEnum

from msgspec.structs import replace

from capacity_agent.cli.commands.rebalance.lease import RebalanceLease
from capacity_agent.cli.commands.rebalance.preflight import format_budget_refusal
from capacity_agent.cli.commands.rebalance.progress import Action, ProgressReporter
from capacity_agent.core.backoff import compute_backoff_delay
from capacity_agent.core.errors import RefusedError, UnavailableError
from capacity_agent.core.model.pods import Pod
from capacity_agent.core.model.slot_settings import RECORD_PREFIX
from capacity_agent.core.model.snapshot import Snapshot
from capacity_agent.core.slots.slot_group import GroupKey, get_group_key
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.client.errors import ApiError, DeniedError
from capacity_agent.kube.client.pod_removal import delete_pod, evict_pod
from capacity_agent.kube.client.slot_records import begin_rebalance, end_rebalance, read_slot_records
from capacity_agent.kube.client.snapshot_watcher import SnapshotWatcher
from capacity_agent.kube.client.workload_reader import read_workload_spec
from capacity_agent.rebalance.model import Observation, Plan, RebalanceRequest
from capacity_agent.rebalance.planner import build_plan
from capacity_agent.rebalance.steps import Step, plan_step
from capacity_agent.runtime.task_group import open_task_group

_POLL_SECONDS = 0.1
_MAX_STEP_INTERVAL_SECONDS = 1.0
_PLANNING_PAUSE_FACTOR = 4  # Planning takes at most a fifth of one core, however large the cluster is.
_RECORD_PROPAGATION_SECONDS = 1.0  # For injection and the registry to observe the new records.
_IDLE_SECONDS = 3.0
_UNSCHEDULABLE_SECONDS = 15.0  # The scheduler's backoff is at most 10 s.
_SPEC_MAX_AGE_SECONDS = 10.0
_EVICTION_RETRY_SECONDS = 2.0
_MAX_RELOCATION_DELAY_SECONDS = 60.0


class Result(StrEnum):
    """How a rebalance ended."""

    COMPLETE = "complete"
    UNCHANGED = "unchanged"
    DRY_RUN = "dry_run"
    UNSCHEDULABLE = "unschedulable"
    TIMEOUT = "timeout"


class RebalanceRunner:
    """Runs one confirmed plan. `snapshot` has the records and workload specs that the plan was built from."""

    def __init__(
        self,
        api: KubeClient,
        watcher: SnapshotWatcher,
        *,
        lease: RebalanceLease,
        snapshot: Snapshot,
        reporter: ProgressReporter,
        disable_eviction: bool,
    ) -> None:
        self._api = api
        self._watcher = watcher
        self._lease = lease
        self._snapshot = snapshot
        self._reporter = reporter
        self._disable_eviction = disable_eviction
        self._removed_uids: set[str] = set()  # The watch may not show these pods as terminating yet.
        self._retry_times: dict[GroupKey, float] = {}
        self._refusals: dict[GroupKey, str] = {}
        self._spec_read_time = 0.0
        self._relocation_count = 0  # The attempts since the last eviction.
        self._next_relocation_time = 0.0

    async def run(self, request: RebalanceRequest, confirmed_plan: Plan, timeout: float | None) -> Result:
        """Rebalance until it is complete, or for `timeout` seconds."""
        try:
            async with self._api, asyncio.timeout(timeout), open_task_group() as tasks:
                watch_task = tasks.create_task(self._watcher.run())
                plan = await self._record_plan(request, confirmed_plan)
                renewal_task = tasks.create_task(self._lease.renew_periodically())
                result = await self._take_steps(plan)
                renewal_task.cancel()
                await end_rebalance(self._api, plan.namespace)
                watch_task.cancel()
        except TimeoutError:
            return Result.TIMEOUT
        return result

    async def _record_plan(self, request: RebalanceRequest, confirmed_plan: Plan) -> Plan:
        """Plan again, since pods may have changed during the prompt, and write the records and the state together."""
        while True:
            await self._wait_until_synced()
            records = await self._lease.wait_until_expired()
            await self._read_specs(confirmed_plan)
            self._snapshot.slot_records[request.namespace] = records
            plan = build_plan(request, self._observe_cluster())
            if not plan.records.items() <= confirmed_plan.records.items():
                raise RefusedError("nothing was changed, because the plan is outdated; run the command again")
            if await self._write_records(plan, records.resource_version):
                self._reporter.report_records(plan)
                await asyncio.sleep(_RECORD_PROPAGATION_SECONDS)
                await self._check_records(plan)
                return plan

    async def _write_records(self, plan: Plan, resource_version: str) -> bool:
        """Return False if the namespace has changed since `resource_version`."""
        try:
            await begin_rebalance(
                self._api,
                plan.namespace,
                state=plan.state,
                counts=plan.records,
                lease=self._lease.generate_value(),
                resource_version=resource_version,
            )
        except ApiError as error:
            if error.status != 409:
                raise
            return False
        return True

    async def _take_steps(self, plan: Plan) -> Result:
        while True:
            await self._wait_until_synced()
            start_time = time.monotonic()
            idle_seconds = start_time - self._watcher.last_change_time
            blocked_keys = {key for key, retry_time in self._retry_times.items() if retry_time > start_time}
            step = plan_step(
                plan, self._observe_cluster(), is_idle=idle_seconds >= _IDLE_SECONDS, blocked_keys=blocked_keys
            )
            planning_seconds = time.monotonic() - start_time
            self._reporter.report_step(step, self._list_wait_messages(step))
            if not step.waits:
                return Result.COMPLETE
            if idle_seconds >= _UNSCHEDULABLE_SECONDS and all(wait.is_unschedulable for wait in step.waits):
                return Result.UNSCHEDULABLE
            try:
                await self._apply_step(plan, step)
                if start_time > self._spec_read_time + _SPEC_MAX_AGE_SECONDS:
                    await self._read_specs(plan)
            except UnavailableError as error:
                self._reporter.report_waits([f"retrying, because {error}"])
                await asyncio.sleep(_EVICTION_RETRY_SECONDS)
            await asyncio.sleep(max(_POLL_SECONDS, planning_seconds * _PLANNING_PAUSE_FACTOR))
            await self._wait_for_change(start_time)

    async def _wait_for_change(self, start_time: float) -> None:
        """Wait until a pod has changed after `start_time`, but at most until the next step is due."""
        deadline = start_time + _MAX_STEP_INTERVAL_SECONDS
        while self._watcher.last_change_time < start_time and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    async def _wait_until_synced(self) -> None:
        while not self._watcher.is_synced:
            if isinstance(self._watcher.error, DeniedError) and self._watcher.error.status == 403:
                raise self._watcher.error
            if self._watcher.error:
                self._reporter.report_waits([f"retrying, because {self._watcher.error}"])
            await asyncio.sleep(_POLL_SECONDS)

    def _observe_cluster(self) -> Observation:
        pods = self._watcher.copy_pods()
        self._removed_uids &= pods.keys()
        pods |= {uid: replace(pods[uid], terminating=True) for uid in self._removed_uids}
        snapshot = replace(self._snapshot, nodes=self._watcher.copy_nodes(), pods=pods)
        return Observation(snapshot, self._watcher.list_ready_uids())

    async def _read_specs(self, plan: Plan) -> None:
        """Read the replicas again, since the workloads may be scaled or deleted during the run."""
        revisions = {pod.workload: pod.revision for pod in (self._watcher.copy_pods() or self._snapshot.pods).values()}
        specs = self._snapshot.workload_specs
        for workload, _ in (entry.key for entry in plan.workloads if not entry.protection):
            if workload is None:
                continue
            if spec := await read_workload_spec(self._api, workload, revisions.get(workload, "")):
                specs[workload] = spec
            else:
                specs.pop(workload, None)
        self._spec_read_time = time.monotonic()

    async def _check_records(self, plan: Plan) -> None:
        """Raise RefusedError if the lease is lost, or if a record no longer has the plan's count."""
        records = await read_slot_records(self._api, plan.namespace)
        self._lease.check_holder(records)
        self._snapshot.slot_records[plan.namespace] = records
        for key, slot_count in plan.records.items():
            if records.counts.get(key) != slot_count:
                raise RefusedError(
                    f"stopped, because another client changed the annotation {RECORD_PREFIX}{key} of namespace "
                    f"{plan.namespace}. If a GitOps tool manages it, set it to {slot_count} there and run this again"
                )

    def _list_wait_messages(self, step: Step) -> list[str]:
        refusals = (self._refusals.get(workload.plan.key) for workload in step.workloads if workload.outdated_pods)
        return [*filter(None, refusals), *(wait.message for wait in step.waits)]

    async def _apply_step(self, plan: Plan, step: Step) -> None:
        relocations = step.relocations if time.monotonic() >= self._next_relocation_time else []
        if not (step.recreations or relocations or step.evictions):
            return
        await self._check_records(plan)
        if relocations:
            self._relocation_count += 1
            delay = compute_backoff_delay(self._relocation_count, max_delay=_MAX_RELOCATION_DELAY_SECONDS)
            self._next_relocation_time = time.monotonic() + delay
        await self._remove_pods(step.evictions, Action.EVICTED)
        await self._remove_pods(step.recreations + relocations, Action.RECREATED)

    async def _remove_pods(self, pods: Iterable[Pod], action: Action) -> None:
        for pod in pods:
            key = get_group_key(pod)
            if time.monotonic() < self._retry_times.get(key, 0):
                continue
            try:
                if action is Action.EVICTED and not self._disable_eviction:
                    await evict_pod(self._api, pod)
                else:
                    await delete_pod(self._api, pod)
            except ApiError as error:
                self._handle_refusal(pod, error)
                continue
            self._removed_uids.add(pod.uid)
            self._refusals.pop(key, None)
            self._watcher.last_change_time = time.monotonic()
            if action is Action.EVICTED:
                self._relocation_count = 0
            self._reporter.report_action(pod, action)

    def _handle_refusal(self, pod: Pod, error: ApiError) -> None:
        """Delay the workload's next attempt, unless `pod` is deleted or has changed, which the watch will show."""
        if error.status in (404, 409):
            return
        name = pod.workload.kind_and_name if pod.workload else pod.name
        message = format_budget_refusal(name, error)
        if isinstance(error, DeniedError) and not message:
            raise error
        key = get_group_key(pod)
        self._refusals[key] = message or f"{name}: pod {pod.name} was not removed, because {error}"
        self._retry_times[key] = time.monotonic() + max(_EVICTION_RETRY_SECONDS, 0 if message else error.retry_after)
