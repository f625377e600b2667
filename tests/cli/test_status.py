import json
import sys
from itertools import islice

from capacity_agent.cli.commands.status.status_table import StatusTable
from capacity_agent.wire.v1 import admission_pb2 as pb
from capacity_agent.wire.v1 import decision_pb2
from tests.support.metrics import scrape_metrics
from tests.support.processes import COMMAND, Process, reserve_port, run_cli, wait_until


def test_problems_listed_before_nodes(k8s):
    registered, refused, _ = (k8s.add_pod(name) for name in ("registered", "refused", "bare"))
    registry = k8s.start_registry()
    assert k8s.start_sidecar(registry, "--on-unlimited", "refuse", pod=refused).wait() == 78
    k8s.start_sidecar(registry, pod=registered).wait_for_capacity(3755)
    assert registry.run_cli("book", "job", "--cpu", "1800m", "--memory", "1Gi").returncode == 0

    text = registry.run_cli("status", "--node", k8s.node).stdout
    assert text.startswith("3 workers on 1 node: 1 refused, 1 missing, 1 registered.\nSidecar versions: ")
    offsets = [text.index(part) for part in ("/refused on", "reported as 7510m", "/bare on", f"{k8s.node}: 3 workers")]
    assert offsets == sorted(offsets)
    assert "[####====........] 1800m booked, 3755m registered of 7510m" in text
    assert "\x1b" not in text

    listed = json.loads(registry.run_cli("status", "--node", k8s.node, "-o", "json").stdout)
    assert [(worker["state"], worker["cpu"]["value"]) for worker in listed["workers"]] == [
        ("missing", 0),
        ("refused", 0),
        ("registered", 3755),
    ]


def test_status_shows_delivery(k8s):
    with_files, without_files, observed = (k8s.add_pod(name) for name in ("with-files", "without-files", "observed"))
    k8s.add_pod("limited", limits={"cpu": "1", "memory": "1Gi"})
    registry = k8s.start_registry()
    k8s.start_sidecar(registry, pod=with_files).wait_until_ready()
    k8s.start_sidecar(registry, pod=without_files, export=False).wait_until_ready()
    k8s.start_sidecar(registry, "--observe", "--on-unlimited", "refuse", pod=observed, export=False)
    wait_until(lambda: registry.list_workers(node=k8s.node)[f"{k8s.namespace}/observed"].would_refuse)

    listed = json.loads(registry.run_cli("status", "--node", k8s.node, "-o", "json").stdout)["workers"]
    assert [
        (worker["name"].partition("/")[2], worker["delivery"], worker["unprotected"], worker["would_refuse"])
        for worker in listed
    ] == [
        ("limited", "limits", False, False),
        ("observed", "none", True, True),
        ("with-files", "files", False, False),
        ("without-files", "none", False, False),
    ]
    text = registry.run_cli("status", "--node", k8s.node).stdout
    assert "Delivery: files (1), none (1)" in text
    assert f"observe mode.\n  {k8s.namespace}/observed on {k8s.node} (node_wide)" in text


def test_watch_survives_registry_restart(host):
    registry = host.start_registry()
    watch = start_watch(host, registry)
    wait_until(lambda: "none yet" in watch.get_output(), watch.get_output)
    registry.kill()
    wait_until(lambda: "is unavailable" in watch.get_output(), watch.get_output)
    host.start_sidecar(registry.start())
    wait_until(lambda: "1 registered" in watch.get_output(), watch.get_output)


def start_watch(environment, registry, *flags):
    watch = Process([COMMAND, "status", "--watch", *registry.client_flags, *flags], environment.directory / "watch")
    environment.exit_stack.callback(watch.kill)
    return watch


def test_watch_lists_once_and_matches_list(host):
    def get_last_output():
        complete_lines = watch.get_output().split("\n")[:-1]
        return json.loads(complete_lines[-1]) if complete_lines else {"workers": None}

    address = f"127.0.0.1:{reserve_port()}"
    registry = host.start_registry("--metrics-listen", address)
    watch = start_watch(host, registry, "-o", "json", "--node", "machine")
    wait_until(lambda: get_last_output()["workers"] == [], watch.get_output)
    host.start_sidecar(registry, env={"NODE_NAME": "elsewhere"}).wait_until_ready()
    remaining = host.start_sidecar(registry)
    terminated = host.start_sidecar(registry)
    wait_until(lambda: len(get_last_output()["workers"]) == 2, watch.get_output)
    terminated.terminate()
    wait_until(
        lambda: (
            [(worker["name"], worker["cpu"]["value"]) for worker in get_last_output()["workers"]]
            == [(remaining.name, 8000)]
        ),
        watch.get_output,
    )
    counts = [line for line in scrape_metrics(address).splitlines() if "_count{" in line and "ListWorkers" in line]
    assert [float(line.split()[-1]) for line in counts] == [1]
    assert get_last_output() == json.loads(registry.run_cli("status", "-o", "json", "--node", "machine").stdout)


def test_watch_requires_only_list_permission(k8s):
    k8s.add_pod("first")
    registry = k8s.start_registry(tls=True)
    token = k8s.directory / "token"
    token.write_text(k8s.create_operator_token(("workers", "list")))
    watch = start_watch(k8s, registry, "--token-file", token, "--node", k8s.node)
    wait_until(lambda: "1 missing" in watch.get_output(), watch.get_output)
    second = k8s.add_pod("second")
    wait_until(lambda: "2 missing" in watch.get_output(), watch.get_output)
    k8s.api.delete(second)
    wait_until(lambda: watch.get_output().count("1 missing") == 2, watch.get_output)


def build_worker(name, node="node", **fields):
    registered = {"state": pb.WORKER_STATE_REGISTERED, "delivery": decision_pb2.DELIVERY_LIMITS}
    registered |= {"capacity": {"cpu_milli": 900}, "cpu_source": decision_pb2.SOURCE_NODE_SHARE}
    return pb.Worker(key=name, name=name, node=node, **registered | fields)


def test_update_cost_independent_of_cluster_size():
    def count_update_calls(node_count):
        table = StatusTable(wide=False)
        calls = []
        table.update(
            [build_worker(f"w{index}", f"node-{index // 3}", unprotected=index % 2) for index in range(3 * node_count)],
            [],
        )
        list(table.render_lines())
        sys.setprofile(lambda frame, event, argument: calls.append(event))
        try:
            assert table.update([build_worker("w0", "node-0", capacity={"cpu_milli": 123})], [])
            screen = list(islice(table.render_lines(), 50))
        finally:
            sys.setprofile(None)
        assert "1923m registered" in "".join(screen)
        return len(calls)

    assert count_update_calls(1000) == count_update_calls(100)


def test_problem_categories_follow_updates():
    no_source = {"cpu_source": decision_pb2.SOURCE_UNSPECIFIED}
    table = StatusTable(wide=False)
    workers = [
        build_worker("healthy"),
        build_worker("without_files", delivery=decision_pb2.DELIVERY_NONE, unprotected=True),
        build_worker("oversold", delivery=decision_pb2.DELIVERY_FILES, oversold=True),
        build_worker("observed", state=pb.WORKER_STATE_OBSERVING, would_refuse=True, cause="too small", **no_source),
        build_worker(
            "waiting", state=pb.WORKER_STATE_WAITING, reason=decision_pb2.REASON_NO_SLOT, cause="full", **no_source
        ),
    ]
    table.update(workers, [pb.Node(name="node", allocatable={"cpu_milli": 8000})])
    text = " ".join(" ".join(table.render_lines()).split())
    for part in (
        "Delivery: limits (1), files (1), none (1) Workers with the delivery none",
        "capacity-agent/export. without_files on node",
        "observe mode. observed on node too small",
        "Waiting: waiting on node (no_slot) full",
        "requests close to their shares, and roll out the change. node",
        "node: 5 workers, oversold",
        "healthy registered 900m 0 node_share/- limits",
        "without_files registered 900m 0 node_share/- unprotected",
    ):
        assert part in text
    assert table.to_json()["nodes"][0]["oversold"]

    assert not table.update(workers, [])
    table.update([build_worker("oversold"), build_worker("without_files")], [], ["observed", "waiting"])
    fresh = StatusTable(wide=False)
    fresh.update(
        map(build_worker, ("healthy", "oversold", "without_files")),
        [pb.Node(name="node", allocatable={"cpu_milli": 8000})],
    )
    assert list(table.render_lines()) == list(fresh.render_lines())


def test_booking_columns_appear_only_with_bookings():
    def render_text():
        return "\n".join(table.render_lines())

    table = StatusTable(wide=False)
    table.update([build_worker("idle", "node-a"), build_worker("busy", "node-b")], [])
    text_without_bookings = render_text()
    assert "booked" not in text_without_bookings.lower()

    table.update([build_worker("busy", "node-b", booking_count=1, booked={"cpu_milli": 500})], [])
    assert render_text().count("BOOKED") == 2
    assert "500m booked, 900m registered" in render_text()
    assert "# booked" in render_text()

    table.update([build_worker("busy", "node-b")], [])
    assert render_text() == text_without_bookings


def test_unavailable_registry_exits_69():
    result = run_cli("status", "--registry", f"127.0.0.1:{reserve_port()}")
    assert result.returncode == 69
    assert "is unavailable" in result.stderr
