"""The sidecar's trace recorder, in this process."""

import random

import pytest
from opentelemetry.sdk.trace import TracerProvider

from capacity_agent.core.errors import StaleViewError, UnavailableError
from capacity_agent.core.model.decision import Decision, Outcome, Reason
from capacity_agent.sidecar.deferred_tracing import DeferredTracing, is_trace_sampled
from capacity_agent.telemetry.span_attributes import WORKLOAD_ATTRIBUTES
from tests.telemetry.semantic_conventions import STABLE_NAMES, assert_follows_conventions


@pytest.fixture
def tracing(monkeypatch, collector):
    """The recorder of an observing sidecar, which exports to `collector`."""
    variables = {name: str(value) for name, value in collector.build_environment().items()}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return DeferredTracing(variables, observing=True)


@pytest.mark.parametrize(
    ("error_type", "outcome", "status", "code"),
    [(UnavailableError, "failed", "why", "UNAVAILABLE"), (StaleViewError, "stale", None, "ABORTED")],
)
def test_failed_registration_is_not_traced_as_success(*, tracing, collector, error_type, outcome, status, code):
    root_span = tracing.begin_trace("capacity.decision", 1)
    error = error_type("why")
    with pytest.raises(error_type), tracing.record_call(root_span, "Register", "[::1]:7510"):
        raise error
    trace_ids = tracing.end_trace(root_span, Decision(Outcome.REGISTER), error)
    tracing.flush()
    spans = collector.wait_for_trace(trace_ids, 2)
    root = spans["capacity.decision"]
    call = spans["client capacity.v1.RegistryService/Register"]
    assert root.attributes["capacity.outcome"] == outcome
    assert root.attributes["capacity.message"] == "not registered: why"
    assert root.attributes["capacity.observing"] is True
    assert root.error == status
    assert call.error == status
    assert call.attributes["rpc.status_code"] == code
    assert call.attributes["server.address"] == "::1"
    assert_follows_conventions(spans.values())


def test_root_span_of_running_worker_does_not_say_wait(tracing, collector):
    tracing.end_start(Decision(Outcome.WAIT, reason=Reason.COUNTING))
    tracing.flush()
    assert collector.wait_for_span("capacity.start").attributes["capacity.outcome"] == "would_wait"


def test_start_trace_size_is_limited():
    tracing = DeferredTracing({}, observing=False)
    names = [tracing.begin_decision(Decision(Outcome.REGISTER), [1, 2, 3]).name for _ in range(101)]
    assert names == ["capacity.start"] * 100 + ["capacity.decision"]


@pytest.mark.parametrize("argument", ["", "0", "0.3", "1", "2", "nan", "half"])
@pytest.mark.parametrize("prefix", ["", "parentbased_"])
@pytest.mark.parametrize("sampler_name", ["always_on", "ALWAYS_OFF", "traceidratio", "unknown"])
def test_sampling_agrees_with_sdk(monkeypatch, sampler_name, prefix, argument):
    environment = {"OTEL_TRACES_SAMPLER": prefix + sampler_name, "OTEL_TRACES_SAMPLER_ARG": argument}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    sampler = TracerProvider(shutdown_on_exit=False).sampler
    generator = random.Random(1)
    for trace_id in (generator.getrandbits(128) for _ in range(20)):
        expected = sampler.should_sample(None, trace_id, "span").decision.is_sampled()
        assert is_trace_sampled(trace_id, environment) == expected


def test_workload_attributes_are_stable_conventions():
    assert set(WORKLOAD_ATTRIBUTES.values()) <= STABLE_NAMES
