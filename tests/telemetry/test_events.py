"""Kubernetes Events, on a real API server."""

import asyncio

from msgspec.structs import replace

from capacity_agent.core.model.decision import Decision, Outcome, Reason
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.registry.controllers import event_recorder
from capacity_agent.telemetry.log import SilentLog
from tests.support.simulated_sidecar import build_pod_identity
from tests.telemetry.events import wait_for_events
from tests.telemetry.monitoring import parse_table_names

WAIT_DECISION = Decision(Outcome.WAIT, reason=Reason.TERMINATING_PODS)


def run_with_event_recorder(api, scenario):
    """Run `scenario(record_decisions)` on a thread while a real EventRecorder sends the Events."""

    async def main():
        client = KubeClient(str(api.kubeconfig))
        recorder = event_recorder.EventRecorder(client, SilentLog())
        loop = asyncio.get_running_loop()
        recorder_task = asyncio.create_task(recorder.run())

        def enqueue_decisions(pod, decisions):
            for decision in decisions:
                recorder.record_decision(build_pod_identity(pod), None, decision)

        def record_decisions(pod, *decisions):
            loop.call_soon_threadsafe(enqueue_decisions, pod, decisions)

        async with client:
            try:
                await asyncio.to_thread(scenario, record_decisions)
            finally:
                recorder_task.cancel()

    asyncio.run(main())


def test_decisions_are_recorded_as_pod_events(k8s):
    registry = k8s.start_registry()
    first_pod = k8s.add_pod()
    divided_message = k8s.start_sidecar(registry, pod=first_pod).wait_for_record("capacity.registered")["message"]
    assert wait_for_events(k8s.api, first_pod, 1) == [("Normal", "CapacityDivided", divided_message)]

    limited_pod = k8s.add_pod(limits={"cpu": "7", "memory": "1Gi"})
    k8s.start_sidecar(registry, pod=limited_pod).wait_until_ready()
    changed_message = f"{registry.wait_for_record('capacity.changed')['message']} (was 7510m CPU and 27.59Gi memory)"
    assert wait_for_events(k8s.api, first_pod, 2)[1] == ("Normal", "CapacityChanged", changed_message)

    k8s.api.delete(limited_pod, grace_seconds=600)
    waiting_pod = k8s.add_pod()
    refused_pod = k8s.add_pod()
    waiting_sidecar = k8s.start_sidecar(registry, "--min-cpu", "1", pod=waiting_pod)
    waiting_message = waiting_sidecar.wait_for_record("capacity.waiting")["message"]
    assert wait_for_events(k8s.api, waiting_pod, 1) == [("Normal", "CapacityWaiting", waiting_message)]

    # The refusal changes the node's allocation, which can add an Event to the waiting pod.
    refused_sidecar = k8s.start_sidecar(registry, "--on-unlimited", "refuse", pod=refused_pod)
    refusal_message = refused_sidecar.wait_for_record("capacity.refused")["message"]
    assert wait_for_events(k8s.api, refused_pod, 1) == [("Warning", "CapacityRefused", refusal_message)]
    assert wait_for_events(k8s.api, limited_pod) == []
    description = k8s.api.run_kubectl("-n", k8s.namespace, "describe", "pod", refused_pod["metadata"]["name"]).stdout
    assert "CapacityRefused" in description
    reasons = {
        reason for pod in (first_pod, waiting_pod, refused_pod) for _, reason, _ in wait_for_events(k8s.api, pod)
    }
    assert reasons <= parse_table_names("Kubernetes Events")


def test_rate_limited_pod_does_not_delay_others(k8s, monkeypatch):
    monkeypatch.setattr(event_recorder, "POD_INTERVAL_SECONDS", 3600)
    noisy_pod = k8s.add_pod()
    quiet_pod = k8s.add_pod()

    def run_scenario(record_decisions):
        for event_count in range(1, event_recorder.POD_BURST + 1):
            record_decisions(noisy_pod, WAIT_DECISION)
            wait_for_events(k8s.api, noisy_pod, event_count)
        record_decisions(noisy_pod, WAIT_DECISION)
        record_decisions(quiet_pod, WAIT_DECISION)
        wait_for_events(k8s.api, quiet_pod, 1)

    run_with_event_recorder(k8s.api, run_scenario)
    assert len(wait_for_events(k8s.api, noisy_pod)) == event_recorder.POD_BURST


def test_rate_limit_keeps_only_newest_event(k8s, monkeypatch):
    monkeypatch.setattr(event_recorder, "POD_BURST", 1)
    monkeypatch.setattr(event_recorder, "POD_INTERVAL_SECONDS", 0.5)
    pod = k8s.add_pod()

    def run_scenario(record_decisions):
        for event_count, causes in enumerate((["a", "b"], ["c", "d\x1b[2J"]), 1):
            record_decisions(pod, *(replace(WAIT_DECISION, cause=cause) for cause in causes))
            wait_for_events(k8s.api, pod, event_count)

    run_with_event_recorder(k8s.api, run_scenario)
    assert [message for _, _, message in wait_for_events(k8s.api, pod)] == ["waiting: b", r"waiting: d\x1b[2J"]
