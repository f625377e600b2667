#!/bin/sh
# Prints a PodMonitor, and alerts.yaml as a PrometheusRule, for the Prometheus Operator.
# Usage: for-operator.sh [URL_OF_DOCS] | kubectl apply -f -
set -eu

cat <<'END'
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
END
docs=${1:-docs}
sed -e 's/^./  &/' -e "s|runbook_url: docs|runbook_url: ${docs%/}|" "$(dirname "$0")/alerts.yaml"
