# For `promtool test rules`. One sample a minute; `_` is a missed scrape. A check with no exp_alerts expects silence.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - name: unprotected workers fire once across a registry restart, and resolve when fixed
    interval: 1m
    input_series:
      - {series: 'capacity_workers_unprotected{state="missing",pod="a"}', values: 8x5 stale}
      - {series: 'capacity_workers_unprotected{state="missing",pod="b"}', values: _x8 8x12 0x20}
    alert_rule_test:
      - alertname: CapacityWorkersBelieveWholeNode
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: 8 running workers report their whole node as their capacity, uncorrected.
              runbook_url: docs/troubleshooting.md#capacityworkersbelievewholenode
      - {alertname: CapacityWorkersBelieveWholeNode, eval_time: 27m}

  - name: re-registration with an empty database does not fire
    interval: 1m
    input_series:
      - {series: 'capacity_workers_unprotected{state="missing"}', values: 2000 2000 0x20}
    alert_rule_test:
      - {alertname: CapacityWorkersBelieveWholeNode, eval_time: 5m}
      - {alertname: CapacityWorkersBelieveWholeNode, eval_time: 10m}

  - name: observe mode fires only after a day
    interval: 5m
    input_series:
      - {series: 'capacity_workers_unprotected{state="observing"}', values: 8x100 _x3 8x200}
    alert_rule_test:
      - {alertname: CapacityWorkersBelieveWholeNode, eval_time: 1h}
      - {alertname: CapacityObserveLeftOn, eval_time: 23h}
      - alertname: CapacityObserveLeftOn
        eval_time: 24h
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: 8 workers are only observed, and still report their whole node as their capacity.
              runbook_url: docs/troubleshooting.md#capacityobservelefton

  - name: a standby or a failover does not fire; two standbys or no scrape target do
    interval: 1m
    input_series:
      - {series: 'capacity_registry_active{pod="a"}', values: 1x10 stale _x8 0x20 stale}
      - {series: 'capacity_registry_active{pod="b"}', values: 0x12 1x17 0x9 stale}
    alert_rule_test:
      - {alertname: CapacityRegistryDown, eval_time: 10m}
      - {alertname: CapacityRegistryDown, eval_time: 12m}
      - {alertname: CapacityRegistryDown, eval_time: 18m}
      - alertname: CapacityRegistryDown
        eval_time: 37m
        exp_alerts: &down
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No registry is active, or none is scraped. New workers wait; running ones keep their capacity.
              runbook_url: docs/troubleshooting.md#capacityregistrydown
      - {alertname: CapacityRegistryDown, eval_time: 60m, exp_alerts: *down}

  - name: an API server restart does not fire; an outage does
    interval: 1m
    input_series:
      - {series: 'capacity_watch_age_seconds{resource="pods"}', values: 30x5 60+60x3 30x10 60+60x10}
      - {series: 'capacity_watch_age_seconds{resource="nodes"}', values: 30x5 60+60x3 30x10 60+60x10}
    alert_rule_test:
      - {alertname: CapacityWatchStale, eval_time: 9m}
      - {alertname: CapacityWatchStale, eval_time: 20m}
      - alertname: CapacityWatchStale
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The registry cannot watch the API server, so new workers wait.
              runbook_url: docs/troubleshooting.md#capacitywatchstale

  - name: a transient database failure does not fire; a permanent failure does
    interval: 1m
    input_series:
      - {series: capacity_storage_failures_total, values: 0 50x19 50+10x20}
    alert_rule_test:
      - {alertname: CapacityStorageFailing, eval_time: 4m}
      - {alertname: CapacityStorageFailing, eval_time: 11m}
      - alertname: CapacityStorageFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The registry cannot write to its database, so new workers and bookings wait.
              runbook_url: docs/troubleshooting.md#capacitystoragefailing

  - name: one pod in a crash loop alerts; Jobs that were refused once do not
    interval: 1m
    input_series:
      - {series: 'capacity_refusals_total{reason="node_wide"}', values: 0 1x5 2x5 3x5 4x5}
      - {series: 'capacity_refusals_total{reason="below_minimum"}', values: 0 20x30}
    alert_rule_test:
      - {alertname: CapacityWorkersRefused, eval_time: 9m}
      - alertname: CapacityWorkersRefused
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, reason: node_wide}
            exp_annotations:
              summary: Workers are refused repeatedly, with the reason node_wide.
              runbook_url: docs/troubleshooting.md#capacityworkersrefused

  - name: a worker that waits indefinitely alerts; slow starts and a refused Job do not
    interval: 1m
    input_series:
      - {series: 'capacity_stuck_age_seconds{state="waiting"}', values: 0+60x30}
      - {series: 'capacity_stuck_age_seconds{state="missing"}', values: 600x30}
      - {series: 'capacity_stuck_age_seconds{state="refused"}', values: 0+60x30}
    alert_rule_test:
      - {alertname: CapacityWorkersStuck, eval_time: 15m}
      - alertname: CapacityWorkersStuck
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, state: waiting}
            exp_annotations:
              summary: A worker has been waiting for more than 15 minutes.
              runbook_url: docs/troubleshooting.md#capacityworkersstuck

  - name: workers that have the sidecar but read the whole node page, with those that have none
    interval: 1m
    input_series:
      - {series: 'capacity_workers_unprotected{state="registered"}', values: 8x20}
      - {series: 'capacity_workers_unprotected{state="missing"}', values: 0x12 2x8}
    alert_rule_test:
      - alertname: CapacityWorkersBelieveWholeNode
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: 8 running workers report their whole node as their capacity, uncorrected.
              runbook_url: docs/troubleshooting.md#capacityworkersbelievewholenode
      - alertname: CapacityWorkersBelieveWholeNode
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: 10 running workers report their whole node as their capacity, uncorrected.
              runbook_url: docs/troubleshooting.md#capacityworkersbelievewholenode

  - name: brief waits for a slot during a rollout do not fire; an indefinite wait does
    interval: 1m
    input_series:
      - {series: 'capacity_stuck_age_seconds{state="waiting",reason="no_slot"}', values: 20x30 60+60x30}
    alert_rule_test:
      - {alertname: CapacityWorkersWithoutSlot, eval_time: 30m}
      - alertname: CapacityWorkersWithoutSlot
        eval_time: 55m
        exp_alerts: &without_slot
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A pod has had no free slot for more than 10 minutes. Add a node, or run `capacity-agent rebalance`.
              runbook_url: docs/troubleshooting.md#capacityworkerswithoutslot
      - {alertname: CapacityWorkersStuck, eval_time: 55m}

  - name: pods that are unschedulable until an autoscaler adds a node do not fire; a permanent lack of slots does
    interval: 1m
    input_series:
      - {series: 'capacity_stuck_age_seconds{state="unschedulable",reason="no_slot"}', values: 0+60x8 0x10 60+60x30 0x5}
    alert_rule_test:
      - {alertname: CapacityWorkersWithoutSlot, eval_time: 8m}
      - {alertname: CapacityWorkersWithoutSlot, eval_time: 30m}
      - {alertname: CapacityWorkersWithoutSlot, eval_time: 45m, exp_alerts: *without_slot}
      - {alertname: CapacityWorkersStuck, eval_time: 45m}
      - {alertname: CapacityWorkersWithoutSlot, eval_time: 53m}

  - name: a roll-out replaces pods for an hour, and a later roll-out never converges
    interval: 1m
    input_series:
      - {series: 'capacity_replacements_total', values: 0+5x60 300x59 300+1x140}
    alert_rule_test:
      - {alertname: CapacityReplacementsContinue, eval_time: 60m}
      - {alertname: CapacityReplacementsContinue, eval_time: 125m}
      - alertname: CapacityReplacementsContinue
        eval_time: 250m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The registry has been replacing pods that have no slot for two hours.
              runbook_url: docs/troubleshooting.md#capacityreplacementscontinue

  - name: a Job oversells a node for minutes, and a Deployment oversells two permanently, across a restart of the registry
    interval: 1m
    input_series:
      - {series: 'capacity_nodes_oversold', values: 1x5 0x14 2x5 _x2 2x20}
      - {series: 'capacity_node_oversold_ratio{node="a",resource="cpu",cause="requests"}', values: _x30 0.1x20}
    alert_rule_test:
      - {alertname: CapacityNodesOversold, eval_time: 8m}
      - {alertname: CapacityNodesOversold, eval_time: 16m}
      - alertname: CapacityNodesOversold
        eval_time: 38m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: On 2 nodes, fixed shares and requests exceed the allocatable capacity.
              description: The largest excess is 10% of the cpu of a. Give its workers requests close to their shares.
              runbook_url: docs/troubleshooting.md#capacitynodesoversold

  - name: overcommit fires with the largest excess and its remedy, and resolves after a roll-out
    interval: 1m
    input_series:
      - {series: 'capacity_nodes_oversold', values: 2x20 0x10}
      - {series: 'capacity_node_oversold_ratio{node="a",resource="cpu",cause="overcommit"}', values: 0.1x20 stale}
      - {series: 'capacity_node_oversold_ratio{node="b",resource="memory",cause="overcommit"}', values: 0.2x20 stale}
    alert_rule_test:
      - alertname: CapacityNodesOversold
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: On 2 nodes, fixed shares and requests exceed the allocatable capacity.
              description: >-
                The largest excess is 20% of the memory of b.
                The cause is on-full: overcommit, so roll out its workers, or run `capacity-agent rebalance`.
              runbook_url: docs/troubleshooting.md#capacitynodesoversold
      - {alertname: CapacityNodesOversold, eval_time: 28m}

  - name: one observed Job that would be refused fires, and resolves after an hour
    interval: 1m
    input_series:
      - {series: 'capacity_observed_refusals_total{reason="no_request"}', values: 0x5 1x80}
    alert_rule_test:
      - {alertname: CapacityWorkersWouldBeRefused, eval_time: 5m}
      - alertname: CapacityWorkersWouldBeRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, reason: no_request}
            exp_annotations:
              summary: Observed workers would have been refused, with the reason no_request.
              runbook_url: docs/troubleshooting.md#capacityworkerswouldberefused
      - {alertname: CapacityWorkersWouldBeRefused, eval_time: 70m}

  - name: shares shrink under bookings, which first drain and later do not
    interval: 1m
    input_series:
      - {series: capacity_workers_overcommitted, values: 3x20 0x9 2x40}
    alert_rule_test:
      - {alertname: CapacityWorkersOverbooked, eval_time: 20m}
      - {alertname: CapacityWorkersOverbooked, eval_time: 40m}
      - alertname: CapacityWorkersOverbooked
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: 2 workers have bookings that exceed their capacity.
              runbook_url: docs/troubleshooting.md#capacityworkersoverbooked

  - name: calls are fast, then idle, then slow; a slow listing does not count
    interval: 1m
    input_series:
      - {series: 'capacity_rpc_duration_seconds_bucket{method="Register",le="1"}', values: 0+10x20 200x50}
      - {series: 'capacity_rpc_duration_seconds_bucket{method="Register",le="2.5"}', values: 0+10x20 200x24 200+10x25}
      - {series: 'capacity_rpc_duration_seconds_bucket{method="Register",le="+Inf"}', values: 0+10x20 200x24 200+10x25}
      - {series: 'capacity_rpc_duration_seconds_bucket{method="ListWorkers",le="1"}', values: 0x70}
      - {series: 'capacity_rpc_duration_seconds_bucket{method="ListWorkers",le="2.5"}', values: 0+10x70}
      - {series: 'capacity_rpc_duration_seconds_bucket{method="ListWorkers",le="+Inf"}', values: 0+10x70}
    alert_rule_test:
      - {alertname: CapacityRegistrySlow, eval_time: 20m}
      - {alertname: CapacityRegistrySlow, eval_time: 45m}
      - alertname: CapacityRegistrySlow
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The 90th percentile latency of registrations or bookings exceeds 1 second.
              runbook_url: docs/troubleshooting.md#capacityregistryslow

  - name: a certificate has 30 days left, then 20, then 2
    interval: 1m
    input_series:
      - {series: 'capacity_certificate_expiry_seconds{pod="a"}', values: 2592000x20 1728000x19 172800x20}
      - {series: 'capacity_certificate_expiry_seconds{pod="b"}', values: 2592000x20 1728000x19 172800x20}
    alert_rule_test:
      - {alertname: CapacityCertificateExpiring, eval_time: 20m}
      - alertname: CapacityCertificateExpiring
        eval_time: 40m
        exp_alerts:
          - &soon
            exp_labels: {severity: warning}
            exp_annotations:
              summary: The registry's certificate expires in less than 21 days.
              runbook_url: docs/troubleshooting.md#capacitycertificateexpiring
      - alertname: CapacityCertificateExpiring
        eval_time: 60m
        exp_alerts:
          - *soon
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The registry's certificate expires in less than 3 days. After that, no new worker starts.
              runbook_url: docs/troubleshooting.md#capacitycertificateexpiring
