"""Loading dumps in the formats and encodings in which users save them."""

import gzip
import json
import tracemalloc

import pytest
import yaml

from capacity_agent.core.errors import InputError
from tests.kube.dumps import (
    EVENTS,
    FOREIGN_NODE,
    JSON,
    LOGS,
    NODES,
    PODS,
    PODS_WITHOUT_KIND,
    YAML,
    build_list,
    encode_content,
    load_snapshot,
)
from tests.support.builders import build_pod

NODE_LIST = json.dumps(build_list(NODES), indent=4) + "\n"
POD_LIST = json.dumps(build_list(PODS_WITHOUT_KIND, "PodList"), indent=4) + "\n"
WARNING = "W0102 15:04:05.000000 1 warnings.go:70] v1 ComponentStatus is deprecated"


def with_metadata(item, **fields):
    return item | {"metadata": item["metadata"] | fields}


def load_contents(directory, *contents):
    """Write each of `contents` to its own file in `directory`, and return the snapshot in those files."""
    paths = [directory / str(index) for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(encode_content(content))
    return load_snapshot(*paths)


EQUIVALENT_DUMPS = {
    "yaml": [YAML],
    "yaml with bare scalars": [YAML.replace("'0.1'", "0.1").replace("'true'", "true")],
    "json with a number": [JSON.replace('"0.1"', "0.1")],
    "yaml documents": ["---\n" + yaml.safe_dump_all(NODES + PODS) + "---\n"],
    "json documents": [json.dumps(build_list(NODES)) + "\n" + json.dumps(build_list(PODS))],
    "json lines": ["\n".join(map(json.dumps, NODES + PODS))],
    "an array": [json.dumps(NODES + PODS)],
    "separate files": [json.dumps(build_list(PODS)), yaml.safe_dump(build_list(NODES))],
    "the API's own lists": [json.dumps(build_list(NODES)), json.dumps(build_list(PODS_WITHOUT_KIND, "PodList"))],
    "twice": [JSON, YAML],
    "other kinds": [json.dumps(build_list([*NODES, *PODS, {"kind": "Service", "metadata": {"name": "s"}}]))],
    "another API's kind of the same name": [JSON, json.dumps(FOREIGN_NODE)],
    "a version that is a number": [JSON.replace('"v1"', "1")],
    "uids that are all zeros": [json.dumps(build_list([with_metadata(item, uid="0" * 32) for item in NODES + PODS]))],
    "uids that are null": [json.dumps(build_list([with_metadata(item, uid=None) for item in NODES + PODS]))],
    "a recreated pod": [json.dumps(with_metadata(PODS[0], uid="earlier")), JSON],
    "indented lists with nothing between": [NODE_LIST.strip() + POD_LIST],
    "an array of lists": [f"[{NODE_LIST},{POD_LIST}]"],
    "cluster-info": [(NODE_LIST + EVENTS).encode() + LOGS + POD_LIST.encode() + LOGS],
    "cluster-info in yaml": [yaml.safe_dump(build_list(NODES)).encode() + LOGS + b"---\n" + YAML.encode() + LOGS],
    "gzip": [gzip.compress(JSON.encode())],
    "two gzip streams": [gzip.compress(NODE_LIST.encode()) + gzip.compress(POD_LIST.encode())],
    "byte-order mark": [JSON.encode("utf-8-sig")],
    "crlf": [YAML.replace("\n", "\r\n")],
    "powershell json": [JSON.replace("\n", "\r\n").encode("utf-16")],
    "powershell yaml": [YAML.replace("\n", "\r\n").encode("utf-16")],
}
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{index}: &a{index} [*a{index - 1}, *a{index - 1}]\n" for index in range(1, 60)
)
INVALID_DUMPS = {
    "empty": (" \n", "is empty"),
    "truncated json": (JSON[:-40], "is cut off"),
    "truncated yaml": (YAML[: YAML.rindex("  spec:")], "is cut off"),
    "truncated utf-16": (JSON.encode("utf-16")[:-1], "cut off"),
    "a table": ("NAME   STATUS\nnode-a Ready\n", "does not hold Kubernetes objects"),
    "other json": ('{"name": "x"}', "does not hold Kubernetes objects"),
    "an array with a malformed list": ('[{"kind": "List", "items": 3}]', "does not hold Kubernetes objects"),
    "binary": (b"\x7fELF\x02\x01\xff\xfe" * 9, "neither JSON nor YAML|not text"),
    "a warning before json": (f"{WARNING}\n{JSON}", "line 1: 'W0102 .* is deprecated'"),
    "a warning before one line of json": (f"\nWarning: old\n{EVENTS}", "line 2: 'Warning: old'"),
    "a warning in brackets": (f"[WARN] old\n{JSON}", r"line 1: '\[WARN\] old'"),
    "a warning that starts with a date": (f"2030/01/02 old\n{JSON}", "line 1: '2030/01/02 old'"),
    "a warning before yaml": (f"{WARNING}\n{YAML}", "line 1: 'W0102"),
    "a warning between lists": (f"{EVENTS}{WARNING}\n{JSON}", "line 2: 'W0102"),
    "an error after json": (f"{EVENTS}Error from server (Forbidden): no", "line 2: 'Error from server"),
    "an error after yaml": (f"{YAML}Error from server (Forbidden): pods: no\n", r"line \d+: 'Error from server"),
    "truncated in a log": (NODE_LIST.encode() + LOGS[:70], "is cut off, in the log that starts at line"),
    "truncated gzip": (gzip.compress(JSON.encode())[:-5], "cut off or damaged"),
    "xz": (b"\xfd7zXZ\x00\x00", "packed with xz; unpack it"),
    "a misspelt kind": (JSON.replace('"Pod"', '"pod"', 1), "whose kind is 'pod'"),
    "no nodes": (json.dumps(build_list(PODS)), "there are no nodes"),
    "no pods": (json.dumps(build_list(NODES)), "there are no pods"),
    "one page": (json.dumps(build_list(NODES + PODS) | {"metadata": {"continue": "x"}}), "only one page"),
    "deep json": ("[" * 5_000_000, "nested too deeply"),
    "deep yaml": ("a: " + "[" * 100_000, "nested too deeply|nesting depth"),
    "aliases": (ALIAS_BOMB, "expands too far"),
    "two yaml lists, no separator": (YAML + YAML, "put a line of ---"),
}


@pytest.mark.parametrize("name", EQUIVALENT_DUMPS)
def test_equivalent_dump_gives_same_snapshot(tmp_path, name):
    expected = load_contents(tmp_path, JSON)
    assert [pod.resources.pod_request for pod in expected.pods.values()] == [(100, 0), (0, 0)]
    assert load_contents(tmp_path, *EQUIVALENT_DUMPS[name]) == expected


@pytest.mark.parametrize("name", INVALID_DUMPS)
def test_invalid_dump_error_names_cause(tmp_path, name):
    content, expected_error = INVALID_DUMPS[name]
    with pytest.raises(InputError, match=expected_error):
        load_contents(tmp_path, content)


@pytest.mark.parametrize("text", [JSON, YAML], ids=["json", "yaml"])
def test_truncated_dump_never_drops_pod(tmp_path, text):
    expected = load_contents(tmp_path, text)
    for length in range(0, len(text), 3):
        try:
            assert load_contents(tmp_path, text[:length]) == expected
        except InputError:
            continue


def test_malformed_first_pod_in_directory_rejected(tmp_path):
    (tmp_path / "a.json").write_text(JSON)
    (tmp_path / "b.jsonl").write_text(
        "\n".join(map(json.dumps, [with_metadata(build_pod("x"), name=None), build_pod("y")]))
    )
    with pytest.raises(InputError, match=r"b\.jsonl .*metadata\.name"):
        load_snapshot(tmp_path)


def test_redacted_pods_distinguished_by_uid(tmp_path):
    pods = [with_metadata(build_pod("REDACTED"), uid=str(index)) for index in range(3)]
    text = json.dumps(build_list(NODES + pods))
    assert len(load_contents(tmp_path, text).pods) == 3
    assert len(load_contents(tmp_path, text, text).pods) == 3


@pytest.mark.parametrize("form", ["one list", "two lists", "logs between", "yaml"])
def test_peak_memory_bounded_by_dump_size(tmp_path, form):
    managed_fields = {"managedFields": [{f"f:field-{index}": {"f:value": {}} for index in range(150)}]}
    pods = [with_metadata(build_pod(f"w{index}"), **managed_fields) for index in range(100)]
    first = json.dumps(build_list(NODES + pods[:50]), indent=4).encode() + b"\n"
    second = json.dumps(build_list(pods[50:]), indent=4).encode() + b"\n"
    single_list = json.dumps(build_list(NODES + pods), indent=4).encode()
    forms = {"one list": single_list, "two lists": first + second, "logs between": first + LOGS + second}
    content = forms.get(form, b"---\n" + single_list)
    load_contents(tmp_path, YAML)  # so that imports are not counted
    tracemalloc.start()
    try:
        assert len(load_contents(tmp_path, content).pods) == 100
        assert tracemalloc.get_traced_memory()[1] < (2 if form == "yaml" else 1.25) * len(content)
    finally:
        tracemalloc.stop()
