"""The contents of deploy/monitoring and of the monitoring docs."""

import json
import re

import yaml

from tests.support.processes import REPO

MONITORING_DIRECTORY = REPO / "deploy/monitoring"
RULES = yaml.safe_load((MONITORING_DIRECTORY / "alerts.yaml").read_text())
ALERTS = RULES["groups"][0]["rules"]
DASHBOARD = json.loads((MONITORING_DIRECTORY / "dashboard.json").read_text())
DASHBOARD_TARGETS = [
    target
    for row_panel in DASHBOARD["panels"]
    for panel in row_panel.get("panels", [row_panel])
    for target in panel["targets"]
]
MONITORING_DOCS = (REPO / "docs/monitoring.md").read_text()
RUNBOOK = (REPO / "docs/troubleshooting.md").read_text()
STARTED_CONTAINER_STATUS = {
    "name": "worker",
    "containerID": "containerd://1",
    "image": "worker",
    "imageID": "",
    "restartCount": 0,
}


def parse_table_names(heading, column=0, page=MONITORING_DOCS):
    """Return the names in backticks in `column` of the tables under `heading`."""
    section = re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#+ |\Z)", page, re.M | re.S)[1]
    rows = [line.split(" | ") for line in section.splitlines() if line.startswith("| ")]
    return {name for row in rows for name in re.findall("`([^`]+)`", row[column])}
