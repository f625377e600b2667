"""Each numeric or duration flag either works or is a usage error, for extreme values."""

import pytest

from capacity_agent.cli.flags.definitions import COMMANDS, parse_arguments
from capacity_agent.core.errors import UsageError

COMMANDS_BY_NUMERIC_FLAG = {
    flag.name: name
    for name, command in COMMANDS.items()
    for _, flags in command.groups
    for flag in flags
    if flag.metavar in ("TIME", "N", "QUANTITY")
}


@pytest.mark.parametrize("flag", COMMANDS_BY_NUMERIC_FLAG)
def test_out_of_range_value_is_usage_error(flag):
    command = COMMANDS_BY_NUMERIC_FLAG[flag]
    positional_arguments = ["id"] if command in ("book", "release") else []
    for text in ("9" * 30, "9" * 5000, "-1", "1e400", "nan", "inf", "\N{SUPERSCRIPT TWO}", "999999999d"):
        with pytest.raises(UsageError, match=f"^{flag}: "):
            parse_arguments([command, f"{flag}={text}", *positional_arguments])


def test_maximum_values_accepted(k8s):
    timers = ["--lease", "24d", "--watch-timeout", "24d", "--grace-period", "9999d", "--quota-window", "9999d"]
    registry = k8s.start_registry(*timers, "--quota", "*=100,100", "--max-bookings", "100000")
    timers = ["--keepalive", "24d", "--poll-interval", "24d", "--timeout", "9999d"]
    k8s.start_sidecar(registry, *timers, pod=k8s.add_pod()).wait_for_capacity(7510)
    minimums = ["--min-cpu", "9P", "--min-memory", "7Ei", "--workers-per-node", "1000"]
    assert k8s.start_sidecar(registry, "--once", *timers, *minimums, pod=k8s.add_pod()).wait() == 78
    size = ["--cpu", "1m", "--memory", "1"]
    assert registry.run_cli("book", "long", *size, "--duration", "3650d", "--timeout", "9999d").returncode == 0
    assert registry.run_cli("status", "--timeout", "9999d").returncode == 0
    assert "Traceback" not in registry.get_output()
