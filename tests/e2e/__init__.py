"""The image and the chart on a real kubelet.

The suite installs capacity-agent, runs workers on one node, and uninstalls. Give it a disposable cluster of Kubernetes
1.34 or newer with cgroup v2. It refuses one that has capacity-agent already.

    KUBECONFIG=FILE E2E_IMAGE=IMAGE .venv/bin/pytest -s tests/e2e

E2E_SIDECAR_IMAGE  The sidecar's image, if it is not E2E_IMAGE.
E2E_OLD_IMAGE      The image of 0.2.0, without which the upgrade is skipped.
E2E_BUSYBOX        The workers' image, if it is not busybox:1.
E2E_DNS_ADDRESS    For a cluster without DNS, an address of this machine at which the suite can answer pods' lookups.
"""
