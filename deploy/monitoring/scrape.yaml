# For prometheus.yml. It scrapes each pod, since a standby has the port too.
scrape_configs:
  - job_name: capacity-registry
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [capacity-agent]}
        selectors:
          - role: pod
            label: app.kubernetes.io/name=capacity-agent,app.kubernetes.io/component=registry
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics, action: keep}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
