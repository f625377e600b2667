import subprocess

import msgspec
import pytest

from capacity_agent import __version__
from capacity_agent.cli.flags.definitions import COMMANDS, parse_arguments
from capacity_agent.core.errors import UsageError
from tests.support.processes import run_cli

UNRESOLVABLE_ADDRESS = "registry.invalid:7510"


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("", "COMMAND"),
        ("run", "--registry HOST:PORT, or --local"),
        ("run --local --registry localhost:1", "--local and --registry contradict"),
        ("run --local --once --worker-rereads", "--once and --worker-rereads contradict"),
        (f"run --registry {UNRESOLVABLE_ADDRESS} --token-file t", "would cross the network in plaintext"),
        ("registry --listen 0.0.0.0:7510", "not loopback"),
        ("registry --tls-cert c", "--tls-cert needs --tls-key"),
        ("registry --database mysql://x", "--database must be"),
        ("registry --quota a=120,5", "two percentages"),
        ("registry --default-cpu 0", "above zero"),
    ],
)
def test_usage_errors_are_one_line(line, expected_text):
    result = run_cli(*line.split())
    assert result.returncode == 2
    assert result.stdout == ""
    assert len(result.stderr.splitlines()) == 1
    assert expected_text in result.stderr


@pytest.mark.parametrize(
    "flags",
    [
        "--min-cpu 1K",
        "--workers-per-node 0",
        "--on-unlimited cpu=maybe",
        "--on-unlimited divide,cpu=refuse",
        "--registry host",
        "--registry ::1:7510",
        "--timeout 0",
        "--timeout soon",
        "--timeout 0.000000001ms",
        "--keepalive 9999d",
        "--keepalive 999ms",
        "--poll-interval 9999d",
        "--min-cpu 1e400",
        "--workers-per-node 99999999999999999999",
    ],
)
def test_invalid_value_error_names_flag(flags):
    with pytest.raises(UsageError, match=f"^{flags.split()[0]}: '"):
        parse_arguments(["run", *flags.split()])


def test_variables_set_omitted_flags(monkeypatch):
    variables = {
        "ONCE": "True",
        "OBSERVE": "false",
        "MIN_CPU": "",
        "MIN_MEMORY": "1Gi",
        "ON_UNLIMITED": "memory=refuse",
    }
    for name, value in (variables | {"SELECTOR": "a=b,c;d", "TIMEOUT": "1m30s"}).items():
        monkeypatch.setenv(f"CAPACITY_AGENT_{name}", value)
    options = parse_arguments(["run", "--min-memory", "2Gi"])
    assert options.rule.once is True
    assert options.readings.observe is False
    assert options.rule.min_cpu == 10
    assert options.rule.min_memory == 2**31
    assert options.client.timeout == 90
    assert options.rule.on_unlimited == ("divide", "refuse")
    assert [selector.text for selector in parse_arguments(["audit"]).source.selector] == ["a=b,c", "d"]
    monkeypatch.setenv("CAPACITY_AGENT_ONCE", "maybe")
    with pytest.raises(UsageError, match="CAPACITY_AGENT_ONCE"):
        parse_arguments(["run"])


def flatten_options(options):
    """Return the declared type and the value of each field of `options` and of its nested structs."""
    fields = {}
    for field in msgspec.structs.fields(options):
        value = getattr(options, field.name)
        if isinstance(value, msgspec.Struct):
            fields |= flatten_options(value)
        else:
            fields[field.name] = field.type, value
    return fields


@pytest.mark.parametrize("name", COMMANDS)
def test_options_fields_match_flags(name):
    command = COMMANDS[name]
    fields = flatten_options(parse_arguments([name, "bash"] if command.argument else [name]))
    expected_names = {flag.dest for _, flags in command.groups for flag in flags}
    if command.argument:
        expected_names.add(command.argument[0])
    assert fields.keys() - {"explicit_flags", "usage_error"} == expected_names
    for field_name in expected_names:
        field_type, value = fields[field_name]
        assert msgspec.convert(value, field_type) == value


def test_empty_flag_value_selects_the_default():
    assert parse_arguments(["run", "--min-cpu", ""]).rule.min_cpu == 10


def test_flag_unsets_a_conflicting_variable(monkeypatch):
    monkeypatch.setenv("CAPACITY_AGENT_REGISTRY", UNRESOLVABLE_ADDRESS)
    assert parse_arguments(["run", "--local"]).client.registry is None


def test_variables_avoid_service_link_names():
    names = [flag.variable for command in COMMANDS.values() for _, flags in command.groups for flag in flags]
    assert not [name for name in names if name.endswith(("_PORT", "_SERVICE_HOST"))]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_examples_parse_and_fit_80_columns(name):
    lines = run_cli(name, "--help").stdout.splitlines()
    assert max(map(len, lines)) <= 80
    examples = [line.split(" >")[0].split()[1:] for line in lines if line.startswith("  capacity-agent ")]
    assert {type(parse_arguments(example)) for example in examples} == {COMMANDS[name].options_type}


def test_version():
    assert run_cli("--version").stdout == f"capacity-agent {__version__}\n"


def test_bash_completes_commands_and_flags():
    script = run_cli("completion", "bash").stdout
    completion_request = (
        'COMP_WORDS=(capacity-agent run --on-u); COMP_CWORD=2; _shtab_capacity_agent; echo "${COMPREPLY[@]}"'
    )
    assert (
        subprocess.run(["bash", "-c", f"{script}\n{completion_request}"], capture_output=True, text=True).stdout
        == "--on-unlimited\n"
    )
