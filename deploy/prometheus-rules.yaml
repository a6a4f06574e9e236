# Alerting rules for Prometheus. Name this file under `rule_files`, or put `groups` in a PrometheusRule's `spec`.
# They expect the scrape job to be called `roundhouse`.
groups:
  - name: roundhouse
    rules:
      - alert: RoundhouseDown
        expr: up{job="roundhouse"} == 0 or absent(up{job="roundhouse"})
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "A replica of the gateway does not answer: {{ $labels.instance }}" }
      - alert: RoundhouseStoreDown
        expr: min(roundhouse_store_up) == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "Keys cannot be read, or usage cannot be written" }
      - alert: RoundhouseLimitsStoreDown
        expr: min(roundhouse_limits_up) == 0
        for: 1m
        labels: { severity: warning }
        annotations: { summary: "Redis is down, so each replica keeps to its own part of the limits" }
      - alert: RoundhouseBackendDown
        expr: max by (backend) (roundhouse_backend_engines) == 0 unless max by (backend) (roundhouse_backend_drained) == 1
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "The backend {{ $labels.backend }} has no engine in rotation" }
      - alert: RoundhouseCanaryWithdrawn
        expr: max by (model) (roundhouse_canary_withdrawn) == 1
        labels: { severity: warning }
        annotations: { summary: "The canary of {{ $labels.model }} is withdrawn" }
      - alert: RoundhouseBudgetNearlySpent
        expr: min by (tenant, budget) (roundhouse_budget_left / roundhouse_budget_limit) <= 0.2
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.tenant }} has {{ $value | humanizePercentage }} left of {{ $labels.budget }}" }
      - alert: RoundhouseBudgetRefusesRequests
        expr: sum by (tenant) (rate(roundhouse_errors_total{code="insufficient_quota"}[5m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "A budget in {{ $labels.tenant }} keeps refusing requests" }
      - alert: RoundhouseBackendCostsMoreThanItEarns
        expr: >-
          sum by (model, backend) (increase(roundhouse_backend_cost_total[1h]))
          > 2 * sum by (model, backend) (increase(roundhouse_cost_total[1h]))
        for: 15m
        labels: { severity: info }
        annotations: { summary: "{{ $labels.model }} on {{ $labels.backend }} costs over twice what tenants are charged" }
      - alert: RoundhouseRequestsFail
        expr: >-
          sum by (model) (rate(roundhouse_requests_total{outcome="failed"}[5m]))
          / sum by (model) (rate(roundhouse_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail" }
      - alert: RoundhouseRequestsWait
        expr: histogram_quantile(0.95, sum by (backend, le) (rate(roundhouse_backend_queue_time_seconds_bucket[5m]))) > 10
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Requests wait over 10 s for {{ $labels.backend }}" }
      - alert: RoundhouseReloadFailed
        expr: increase(roundhouse_reloads_total{outcome="failed"}[10m]) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} has refused a changed config, and keeps the old one" }
