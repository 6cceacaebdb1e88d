# The objective is that 99% of judged requests meet --slo-ttft and --slo-tpot, so the error
# budget is 0.01. The least counts keep one bad request to an idle service from paging anyone.
# A client chooses its tenant's name, so no `command` may ever hold one.
groups:
  - name: everytoken-slo
    rules:
      - record: instance_model:everytoken_slo_missed:ratio_rate5m
        expr: |
          sum by (instance, model) (rate(everytoken_slo_requests_total{result="missed"}[5m]))
            / (sum by (instance, model) (rate(everytoken_slo_requests_total{result!="unknown"}[5m])) > 0)

      - record: instance_model:everytoken_slo_missed:ratio_rate30m
        expr: |
          sum by (instance, model) (rate(everytoken_slo_requests_total{result="missed"}[30m]))
            / (sum by (instance, model) (rate(everytoken_slo_requests_total{result!="unknown"}[30m])) > 0)

      - record: instance_model:everytoken_slo_missed:ratio_rate1h
        expr: |
          sum by (instance, model) (rate(everytoken_slo_requests_total{result="missed"}[1h]))
            / (sum by (instance, model) (rate(everytoken_slo_requests_total{result!="unknown"}[1h])) > 0)

      - record: instance_model:everytoken_slo_missed:ratio_rate6h
        expr: |
          sum by (instance, model) (rate(everytoken_slo_requests_total{result="missed"}[6h]))
            / (sum by (instance, model) (rate(everytoken_slo_requests_total{result!="unknown"}[6h])) > 0)

      # A tenant's series begins above zero, which `increase` does not count. One with fewer samples
      # than that of `(none)` began within the window, so its whole value is new.
      - record: instance_tenant_result:everytoken_slo_requests:increase5m
        expr: |
          sum by (instance, tenant, result) (
            everytoken_tenant_slo_requests_total and (
              count_over_time(everytoken_tenant_slo_requests_total[5m])
                < ignoring (tenant) group_left
              count_over_time(everytoken_tenant_slo_requests_total{tenant="(none)"}[5m])
            ) or increase(everytoken_tenant_slo_requests_total[5m])
          ) > 0

      - record: instance_tenant_result:everytoken_slo_requests:increase30m
        expr: |
          sum by (instance, tenant, result) (
            everytoken_tenant_slo_requests_total and (
              count_over_time(everytoken_tenant_slo_requests_total[30m])
                < ignoring (tenant) group_left
              count_over_time(everytoken_tenant_slo_requests_total{tenant="(none)"}[30m])
            ) or increase(everytoken_tenant_slo_requests_total[30m])
          ) > 0

      - record: instance_tenant_result:everytoken_slo_requests:increase1h
        expr: |
          sum by (instance, tenant, result) (
            everytoken_tenant_slo_requests_total and (
              count_over_time(everytoken_tenant_slo_requests_total[1h])
                < ignoring (tenant) group_left
              count_over_time(everytoken_tenant_slo_requests_total{tenant="(none)"}[1h])
            ) or increase(everytoken_tenant_slo_requests_total[1h])
          ) > 0

      - record: instance_tenant:everytoken_slo_missed:ratio_rate5m
        expr: |
          sum by (instance, tenant) (instance_tenant_result:everytoken_slo_requests:increase5m{result="missed"})
            / (sum by (instance, tenant) (instance_tenant_result:everytoken_slo_requests:increase5m{result!="unknown"}) > 0)

      - record: instance_tenant:everytoken_slo_missed:ratio_rate1h
        expr: |
          sum by (instance, tenant) (instance_tenant_result:everytoken_slo_requests:increase1h{result="missed"})
            / (sum by (instance, tenant) (instance_tenant_result:everytoken_slo_requests:increase1h{result!="unknown"}) > 0)

      # At this rate, 2% of a 30-day budget goes in 1h. The short window ends the alert soon
      # after the misses stop.
      - alert: EverytokenSloBurnFast
        expr: |
          instance_model:everytoken_slo_missed:ratio_rate1h > 14.4 * 0.01
            and instance_model:everytoken_slo_missed:ratio_rate5m > 14.4 * 0.01
            and sum by (instance, model) (
              increase(everytoken_slo_requests_total{result="missed"}[1h])
            ) > 2.5
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests to {{ $labels.model }} on
            {{ $labels.instance }} missed the SLO in the last 1h
          worst_tenant: &most-missed >-
            {{ range printf "topk(1, sum by (tenant) (instance_tenant_result:everytoken_slo_requests:increase30m{instance=%q, result='missed'}) > 0)" $labels.instance | query }}{{ .Labels.tenant }}{{ else }}not known{{ end }}
          command: &explain >-
            everytoken explain
            {{ range printf "everytoken_trace_dir_info{instance=%q}" $labels.instance | query }}'{{ .Labels.path }}'{{ else }}TRACE_DIR{{ end }}
            --since 1h
          runbook_url: docs/runbook.md#requests-miss-the-slo

      # At this rate, 5% of a 30-day budget goes in 6h.
      - alert: EverytokenSloBurnSlow
        expr: |
          instance_model:everytoken_slo_missed:ratio_rate6h > 6 * 0.01
            and instance_model:everytoken_slo_missed:ratio_rate30m > 6 * 0.01
            and sum by (instance, model) (
              increase(everytoken_slo_requests_total{result="missed"}[6h])
            ) > 2.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests to {{ $labels.model }} on
            {{ $labels.instance }} missed the SLO in the last 6h
          worst_tenant: *most-missed
          command: *explain
          runbook_url: docs/runbook.md#requests-miss-the-slo

      # A small tenant can miss every time while its replica looks well.
      - alert: EverytokenTenantSloBurn
        expr: |
          instance_tenant:everytoken_slo_missed:ratio_rate1h > 14.4 * 0.01
            and instance_tenant:everytoken_slo_missed:ratio_rate5m > 14.4 * 0.01
            and sum by (instance, tenant) (
              instance_tenant_result:everytoken_slo_requests:increase1h{result="missed"}
            ) > 2.5
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the requests of {{ $labels.tenant }} on
            {{ $labels.instance }} missed the SLO in the last 1h
          command: *explain
          runbook_url: docs/runbook.md#requests-miss-the-slo

      # The rules above leave these out, and a frozen engine's unstreamed requests are all such.
      - alert: EverytokenSloUnknown
        expr: |
          sum by (instance) (rate(everytoken_slo_requests_total{result="unknown"}[10m]))
            / sum by (instance) (rate(everytoken_slo_requests_total[10m])) > 14.4 * 0.01
            and sum by (instance) (
              increase(everytoken_slo_requests_total{result="unknown"}[10m])
            ) > 2.5
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests to {{ $labels.instance }} may have missed
            the SLO, and cannot be judged
          worst_tenant: >-
            {{ range printf "topk(1, sum by (tenant) (instance_tenant_result:everytoken_slo_requests:increase30m{instance=%q, result='unknown'}) > 0)" $labels.instance | query }}{{ .Labels.tenant }}{{ else }}not known{{ end }}
          command: *explain
          runbook_url: docs/runbook.md#requests-cannot-be-judged

  - name: everytoken-health
    rules:
      - alert: EverytokenErrors
        expr: |
          sum by (instance) (rate(everytoken_failures_total{outcome!="truncated"}[10m]))
            / sum by (instance) (rate(everytoken_requests_total[10m])) > 0.01
            and sum by (instance) (
              increase(everytoken_failures_total{outcome!="truncated"}[10m])
            ) > 2.5
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.instance }} failed"
          worst_tenant: >-
            {{ range printf "topk(1, sum by (tenant) (increase(everytoken_tenant_failures_total{instance=%q, outcome!='truncated'}[10m])) > 0)" $labels.instance | query }}{{ .Labels.tenant }}{{ else }}not known{{ end }}
          command: &report >-
            everytoken report
            {{ range printf "everytoken_trace_dir_info{instance=%q}" $labels.instance | query }}'{{ .Labels.path }}'{{ else }}TRACE_DIR{{ end }}
            --since 1h
          runbook_url: docs/runbook.md#requests-fail

      # A healthy engine cuts no stream, so one is enough.
      - alert: EverytokenCutStreams
        expr: |
          sum by (instance) (increase(everytoken_requests_total{outcome="truncated"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: The engine behind {{ $labels.instance }} cut streams off before their end
          worst_tenant: >-
            {{ range printf "topk(1, sum by (tenant) (increase(everytoken_tenant_requests_total{instance=%q, outcome='truncated'}[10m])) > 0)" $labels.instance | query }}{{ .Labels.tenant }}{{ else }}not known{{ end }}
          command: *report
          runbook_url: docs/runbook.md#requests-fail

      # An engine that has not yet been up gets 30 minutes to load its model.
      - alert: EverytokenEngineDown
        expr: |
          everytoken_engine_up == 0
            unless (
              max_over_time(everytoken_engine_up[30m]) == 0
                and time() - process_start_time_seconds < 30 * 60
            )
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The proxy at {{ $labels.instance }} cannot reach its engine
          runbook_url: docs/runbook.md#an-engine-or-a-proxy-is-down

      - alert: EverytokenProxyDown
        expr: up{job="everytoken"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Prometheus cannot scrape the proxy at {{ $labels.instance }}
          runbook_url: docs/runbook.md#an-engine-or-a-proxy-is-down

      - alert: EverytokenMeasuringMisses
        expr: sum by (instance) (increase(everytoken_measuring_misses_total[10m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The proxy at {{ $labels.instance }} forwards events that it cannot measure
          runbook_url: docs/runbook.md#events-go-unmeasured
