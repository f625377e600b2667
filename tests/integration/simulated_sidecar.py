"""The container `capacity-agent` as a simulated sidecar, for workloads too large for one process for each pod."""

import time

import msgspec

from capacity_agent.core.messages.log_record import build_log_record
from capacity_agent.core.model.decision import ObservedResources, Outcome, Reason
from capacity_agent.core.resources.amounts import UNSET, ResourcePair
from capacity_agent.sidecar.session import Mode
from tests.core.decision_helpers import read_pod
from tests.integration.pod_worker import CAPACITY_FILES
from tests.support.simulated_sidecar import SimulatedSidecar, build_pod_identity

_POLL_INTERVAL_SECONDS = 0.25  # how often a real sidecar that waits reads the downward API files


class InMemorySidecar(SimulatedSidecar):
    """Has ForkedSidecar's interface, keeps its volumes in memory, and is ready as soon as it has a capacity."""

    def __init__(self, pod, registry_address):
        # The base class is initialized in `run_container`, once the credentials are mounted.
        self.session = None
        self.granted_at = None
        self.ready_at = None
        self._identity = build_pod_identity(pod)
        self._registry_address = registry_address
        self._mode = Mode(read_pod(pod).sidecar.policy)
        self._files = {}

    def write_volume(self, volume_name, files):
        """Store `files`, whose names are unique across volumes."""
        self._files |= files

    def read_exported_file(self, volume_name, path):
        """Return the value that a real sidecar would export to `path`."""
        return self.capacity[CAPACITY_FILES.index(path.rpartition("/")[2])]

    def get_records(self, event=None):
        """Return the record of the current decision, if it matches `event`. No earlier record is kept."""
        if not self.session or not self.session.current_decision:
            return []
        record = build_log_record(self._identity, self.session.current_decision)
        return [msgspec.to_builtins(record)] if event in (None, record["event"]) else []

    def get_output(self):
        """Return an empty string, since there is no process."""
        return ""

    async def run_container(self, environment, on_ready):
        """Run until cancelled, and call `on_ready` at the first registration."""
        credentials = {"ca": self._files["ca.crt"].encode(), "token": self._files["token"]}
        super().__init__(self._identity, self._registry_address, mode=self._mode, **credentials)
        self._on_ready = on_ready
        await self.run()

    def decode_response(self, response):
        """Read the downward API files before each decision, and return `response` unchanged."""
        reported = ResourcePair(int(self._files["cpu_limit_milli"]), int(self._files["memory_limit_bytes"]))
        self.session.update_inputs(self._identity, ObservedResources(reported))
        return response

    def handle_synced(self):
        """Record the times of the grant and of readiness. Return the seconds until the next poll, or None."""
        decision = self.session.current_decision
        is_registered = decision.outcome is Outcome.REGISTER
        is_setting_limits = decision.reason is Reason.SETTING_LIMITS
        if (is_registered or is_setting_limits) and self.granted_at is None:
            self.granted_at = time.monotonic()
        if is_registered and self.ready_at is None:
            self.ready_at = time.monotonic()
            self._on_ready()
        # No file changes before the limits are written, and thousands of polls would saturate this process's core.
        if is_setting_limits and self.session.pod_info.written_limits != UNSET:
            return _POLL_INTERVAL_SECONDS
        return None
