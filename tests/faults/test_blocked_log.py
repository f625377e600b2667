"""The reader of the registry's log blocks during a cold start."""

import fcntl
import json
import os

from tests.support.processes import wait_until
from tests.support.simulated_sidecar import SimulatedSidecar, build_host_identity, run_simulated_sidecars


def test_blocked_log_neither_delays_registration_nor_loses_records(host):
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    registry = host.start_registry(preexec_fn=lambda: os.dup2(writer, 1))
    os.close(writer)
    sidecars = [
        SimulatedSidecar(build_host_identity(f"node-{index}", f"worker-{index}"), registry.address)
        for index in range(50)
    ]
    with open(reader) as log, run_simulated_sidecars(sidecars):
        wait_until(lambda: all(sidecar.capacity for sidecar in sidecars))
        assert [registry.check_health(service) for service in ("", "liveness")] == ["SERVING"] * 2
        registered = (record["pod"] for record in map(json.loads, log) if record["event"] == "capacity.registered")
        assert {next(registered) for _ in sidecars} == {f"worker-{index}" for index in range(50)}
