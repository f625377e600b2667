# Written by scripts/generate_packaging.py from deploy/monitoring. Do not edit.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: registry, namespace: capacity-agent}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: capacity-agent, app.kubernetes.io/component: registry}
  podMetricsEndpoints:
    - port: metrics
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: capacity-agent, namespace: capacity-agent}
spec:
  # Prometheus rules for one cluster's registry. Each aggregates over replicas: a standby or a failover changes nothing.
  groups:
    - name: capacity-agent
      rules:
        - alert: CapacityWorkersBelieveWholeNode
          # The window covers a restart of the registry, and the gaps between short Jobs.
          expr: sum(max by (state) (max_over_time(capacity_workers_unprotected{state!="observing"}[5m]))) > 0
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: "{{ $value }} running workers report their whole node as their capacity, uncorrected."
            runbook_url: docs/troubleshooting.md#capacityworkersbelievewholenode

        - alert: CapacityObserveLeftOn
          expr: max(max_over_time(capacity_workers_unprotected{state="observing"}[30m])) > 0
          for: 24h
          labels: {severity: warning}
          annotations:
            summary: "{{ $value }} workers are only observed, and still report their whole node as their capacity."
            runbook_url: docs/troubleshooting.md#capacityobservelefton

        - alert: CapacityRegistryDown
          expr: absent(capacity_registry_active == 1)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No registry is active, or none is scraped. New workers wait; running ones keep their capacity.
            runbook_url: docs/troubleshooting.md#capacityregistrydown

        - alert: CapacityWatchStale
          # A healthy watch receives a response once per --watch-timeout, 30s by default.
          expr: max(capacity_watch_age_seconds) > 120
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: The registry cannot watch the API server, so new workers wait.
            runbook_url: docs/troubleshooting.md#capacitywatchstale

        - alert: CapacityStorageFailing
          expr: sum(increase(capacity_storage_failures_total[5m])) > 0
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: The registry cannot write to its database, so new workers and bookings wait.
            runbook_url: docs/troubleshooting.md#capacitystoragefailing

        - alert: CapacityWorkersRefused
          # A pod in CrashLoopBackOff is refused every five minutes. A single refusal leaves the window in time.
          expr: sum by (reason) (increase(capacity_refusals_total[10m])) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "Workers are refused repeatedly, with the reason {{ $labels.reason }}."
            runbook_url: docs/troubleshooting.md#capacityworkersrefused

        - alert: CapacityWorkersStuck
          expr: max by (state) (capacity_stuck_age_seconds{state!="refused",reason!="no_slot"}) > 900
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "A worker has been {{ $labels.state }} for more than 15 minutes."
            runbook_url: docs/troubleshooting.md#capacityworkersstuck

        - alert: CapacityWorkersWithoutSlot
          # This uses the age, since a long roll-out always has some pod that is unschedulable or waits on its node.
          expr: max(capacity_stuck_age_seconds{reason="no_slot"}) > 600
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: A pod has had no free slot for more than 10 minutes. Add a node, or run `capacity-agent rebalance`.
            runbook_url: docs/troubleshooting.md#capacityworkerswithoutslot

        - alert: CapacityReplacementsContinue
          # A roll-out replaces pods for a while. An endless replacement loop never looks stuck, because each pod is new.
          expr: sum(increase(capacity_replacements_total[15m])) > 0
          for: 2h
          labels: {severity: warning}
          annotations:
            summary: The registry has been replacing pods that have no slot for two hours.
            runbook_url: docs/troubleshooting.md#capacityreplacementscontinue

        - alert: CapacityNodesOversold
          # The window covers a restart of the registry.
          expr: max(max_over_time(capacity_nodes_oversold[5m])) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "On {{ $value }} nodes, fixed shares and requests exceed the allocatable capacity."
            description: >-
              {{ with query "topk(1, capacity_node_oversold_ratio)" }}{{ with first . -}}
              The largest excess is {{ .Value | humanizePercentage }} of the {{ .Labels.resource }} of {{ .Labels.node }}.
              {{ if eq .Labels.cause "overcommit" -}}
              The cause is on-full: overcommit, so roll out its workers, or run `capacity-agent rebalance`.
              {{- else -}}
              Give its workers requests close to their shares.
              {{- end }}{{ end }}{{ end }}
            runbook_url: docs/troubleshooting.md#capacitynodesoversold

        - alert: CapacityWorkersWouldBeRefused
          # An observed worker is evaluated once and then runs, so a single refusal must fire the alert.
          expr: sum by (reason) (increase(capacity_observed_refusals_total[1h])) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "Observed workers would have been refused, with the reason {{ $labels.reason }}."
            runbook_url: docs/troubleshooting.md#capacityworkerswouldberefused

        - alert: CapacityWorkersOverbooked
          expr: max(capacity_workers_overcommitted) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value }} workers have bookings that exceed their capacity."
            runbook_url: docs/troubleshooting.md#capacityworkersoverbooked

        - alert: CapacityRegistrySlow
          expr: |
            histogram_quantile(0.9, sum by (le) (rate(capacity_rpc_duration_seconds_bucket{method=~"Register|Book"}[5m]))) > 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The 90th percentile latency of registrations or bookings exceeds 1 second.
            runbook_url: docs/troubleshooting.md#capacityregistryslow

        - alert: CapacityCertificateExpiring
          # cert-manager renews a 90-day certificate with 30 days left.
          expr: min(capacity_certificate_expiry_seconds) < 21 * 86400
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The registry's certificate expires in less than 21 days.
            runbook_url: docs/troubleshooting.md#capacitycertificateexpiring

        - alert: CapacityCertificateExpiring
          expr: min(capacity_certificate_expiry_seconds) < 3 * 86400
          for: 15m
          labels: {severity: critical}
          annotations:
            summary: The registry's certificate expires in less than 3 days. After that, no new worker starts.
            runbook_url: docs/troubleshooting.md#capacitycertificateexpiring
