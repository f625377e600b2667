"""The docs and the log schema match the code. The tests that receive spans, metrics and Events check those."""

import re

from capacity_agent.bookings.model import BookingRefusalReason
from capacity_agent.core.messages.log_record import Trigger
from capacity_agent.core.model.decision import Reason, ResourceDecision
from capacity_agent.core.model.node_view import Source
from tests.support.processes import RECORD_SCHEMA, REPO
from tests.telemetry.monitoring import ALERTS, DASHBOARD_TARGETS, MONITORING_DOCS, RUNBOOK, parse_table_names

FIELDS = RECORD_SCHEMA["properties"]
DEFINITIONS = RECORD_SCHEMA["$defs"]
SOURCE_CODE = "".join(path.read_text() for path in (REPO / "agent").rglob("*.py"))
# In the source, an event name is next to its severity, or is the value of the key "event".
_SEVERITY = '(?:"INFO"|"WARNING"|"ERROR"|severity)'
_NAME = r'"([a-z]+\.[a-z_.]+)"'
_EVENT = rf'{_SEVERITY},\s+{_NAME}|{_NAME},\s+{_SEVERITY}|"event": {_NAME}'


def test_log_events_match_schema_and_docs():
    schema_events = set(FIELDS["event"]["enum"])
    assert set(map("".join, re.findall(_EVENT, SOURCE_CODE))) == schema_events
    assert parse_table_names("Log events") == schema_events


def test_log_fields_match_schema_and_docs():
    assert set(FIELDS) == parse_table_names("Fields") | parse_table_names("Log events", 2)
    assert (
        set(ResourceDecision.__struct_encode_fields__)
        == set(DEFINITIONS["resource"]["properties"])
        == parse_table_names("CPU and memory")
    )


def test_schema_enums_match_code():
    assert DEFINITIONS["reason"]["enum"] == list(Reason)
    assert DEFINITIONS["booking_reason"]["enum"] == list(BookingRefusalReason)
    assert DEFINITIONS["resource"]["properties"]["source"]["enum"] == [*Source, None]
    assert FIELDS["trigger"]["enum"] == list(Trigger)


def test_troubleshooting_covers_each_reason_and_source():
    assert parse_table_names("Reasons", page=RUNBOOK) == set(Reason)
    assert parse_table_names("Sources", page=RUNBOOK) == set(Source)


def test_each_alert_has_runbook_entry_and_docs():
    entries = re.findall(r"^### (Capacity\w+)$", RUNBOOK, re.M)
    links = {entry: f"docs/troubleshooting.md#{entry.lower()}" for entry in entries}
    assert {(alert["alert"], alert["annotations"]["runbook_url"]) for alert in ALERTS} == set(links.items())
    assert set(re.findall(r"^\| \**(Capacity\w+)", MONITORING_DOCS, re.M)) == set(entries)


def test_kubernetes_event_reasons_match_docs():
    assert set(re.findall(r'"(Capacity[A-Z]\w+)"', SOURCE_CODE)) - {"CapacityProvisioned"} == parse_table_names(
        "Kubernetes Events"
    )


def test_dashboard_trace_queries_use_existing_attributes():
    searches = " ".join(
        f"{target.get('query')} {target.get('tags')}" for target in DASHBOARD_TARGETS if "queryType" in target
    )
    names = set(re.findall(r"(?:capacity|k8s)\.\w[\w.]*", searches))
    assert names
    assert [name for name in names if f'"{name}"' not in SOURCE_CODE] == []
