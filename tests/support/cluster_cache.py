"""Fills a registry's cluster cache without an API server."""


def populate_cluster_cache(cluster_cache, nodes, pods):
    """Replace the objects in `cluster_cache` with `nodes` and `pods`, as a new list from the API server does."""
    cluster_cache.update_nodes([(name, nodes.get(name)) for name in cluster_cache.nodes.keys() | nodes.keys()])
    cluster_cache.update_pods([(key, pods.get(key)) for key in cluster_cache.pods.keys() | pods.keys()])
