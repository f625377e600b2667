"""Reads metrics in the Prometheus text format.

exposition = scrape_metrics("127.0.0.1:9090")
sum_samples(exposition, "capacity_replacements_total")
sum_samples(exposition, "apiserver_request_total", resource="nodes", verb="WATCH")
get_sample_values(exposition, "apiserver_request_total")  # {label values: value}
"""

import urllib3
from prometheus_client.parser import text_string_to_metric_families


def scrape_metrics(address):
    """Return the text of /metrics at `address`, which is `host:port`."""
    response = urllib3.request("GET", f"http://{address}/metrics", timeout=60)
    assert response.status == 200, response.data
    return response.data.decode()


def parse_metric_families(exposition):
    """Return the metric families in `exposition`, each with its `name`, `type` and `samples`."""
    return list(text_string_to_metric_families(exposition))


def find_samples(exposition, name, /, **labels):
    """Return the samples called `name` that have all of `labels`. `name` includes a suffix such as `_total`."""
    # An API server exposes tens of thousands of lines, so only the candidates are parsed.
    lines = [line for line in exposition.splitlines() if line.startswith((f"{name} ", f"{name}{{"))]
    families = parse_metric_families("\n".join(lines))
    return [sample for family in families for sample in family.samples if labels.items() <= sample.labels.items()]


def sum_samples(exposition, name, /, **labels):
    """Return the sum of the samples called `name` that have all of `labels`, or 0 if there are none."""
    return sum(sample.value for sample in find_samples(exposition, name, **labels))


def get_sample_values(exposition, name):
    """Return the value of each sample called `name`, keyed by the tuple of its label values."""
    return {tuple(sample.labels.values()): sample.value for sample in find_samples(exposition, name)}
