"""The alert rules, under promtool."""

import subprocess
from pathlib import Path

import yaml

from tests.support.binaries import require_binary
from tests.support.commands import run_command
from tests.telemetry.monitoring import ALERTS, MONITORING_DIRECTORY, RULES

RULE_TESTS_PATH = Path(__file__).with_name("alert_rule_tests.yaml")


def test_promtool_accepts_rules_and_rule_tests():
    for argv in (["check", "rules", MONITORING_DIRECTORY / "alerts.yaml"], ["test", "rules", RULE_TESTS_PATH]):
        run_command(require_binary("promtool"), *argv)


def test_rule_tests_cover_each_alert_firing_and_inactive():
    checks = [
        check
        for rule_test in yaml.safe_load(RULE_TESTS_PATH.read_text())["tests"]
        for check in rule_test["alert_rule_test"]
    ]
    firing_alerts = {
        (check["alertname"], expected_alert["exp_labels"]["severity"])
        for check in checks
        for expected_alert in check.get("exp_alerts", [])
    }
    assert firing_alerts == {(alert["alert"], alert["labels"]["severity"]) for alert in ALERTS}
    assert {check["alertname"] for check in checks if "exp_alerts" not in check} == {name for name, _ in firing_alerts}


def test_operator_rules_match_with_absolute_links():
    output = subprocess.check_output(
        [MONITORING_DIRECTORY / "for-operator.sh", "https://example.com/manual/"], text=True
    )
    _, rule = yaml.safe_load_all(output.replace("https://example.com/manual/", "docs/"))
    assert rule["spec"] == RULES
    assert output.count("https://example.com/manual/troubleshooting.md#") == len(ALERTS)
