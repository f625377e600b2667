"""A small cluster in the forms that kubectl and support tools write."""

import json

import yaml

from capacity_agent.core.model.selector import DEFAULT_SELECTOR, parse_selector
from capacity_agent.kube.dump.loader import read_dumps
from tests.support.builders import build_node, build_pod


def build_list(items, kind="List"):
    """Return a list object of `kind` that holds `items`."""
    return {"apiVersion": "v1", "items": items, "kind": kind, "metadata": {"resourceVersion": ""}}


def build_log_section(content):
    """Return `content` between the markers that `kubectl cluster-info dump` puts around a container's log."""
    marker = b"==== %s logs for container worker of pod default/w ====\n"
    return marker % b"START" + content + marker % b"END"


def encode_content(content):
    """Return `content` as bytes."""
    return content if isinstance(content, bytes) else content.encode()


def load_snapshot(*paths):
    """Return the snapshot in the dumps at `paths`."""
    return read_dumps([str(path) for path in paths], [parse_selector(DEFAULT_SELECTOR)])


NODES = [build_node()]
PODS = [build_pod("w", requests={"cpu": "0.1"}), build_pod("é", worker=False, limits={"memory": "129e6"})]
PODS_WITHOUT_KIND = [{key: value for key, value in pod.items() if key != "kind"} for pod in PODS]
FOREIGN_NODE = {"apiVersion": "longhorn.io/v1beta2", "kind": "Node", "metadata": {"name": "node-a"}}

JSON = json.dumps(build_list(NODES + PODS), indent=4, ensure_ascii=False)
YAML = yaml.safe_dump(build_list(NODES + PODS), allow_unicode=True)
EVENTS = json.dumps(build_list([{"metadata": {"name": "e"}, "involvedObject": {"kind": "Pod"}}], "EventList")) + "\n"

# Logs may hold objects, another container's markers and any bytes, and may lack their last newline.
_LOG_CONTENT = json.dumps(build_pod("logged")).encode() + b"\n==== END logs for container x of pod a/b ====\n\xff"
LOGS = build_log_section(_LOG_CONTENT) + build_log_section(b"")
