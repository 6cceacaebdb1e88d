# Cases for `promtool test rules`. Series have a sample a minute.
rule_files:
  - ../../deploy/prometheus/rules.yml
evaluation_interval: 1m

tests:
  - name: a fifth of requests miss for an hour, all on one replica, and then none do
    interval: 1m
    input_series:
      - series: everytoken_slo_requests_total{instance="a", model="m", result="met"}
        values: 0+80x120
      - series: everytoken_slo_requests_total{instance="b", model="m", result="missed"}
        values: 0+20x60 1200x60
      - series: everytoken_slo_requests_total{instance="c", model="other", result="met"}
        values: 0+1000x120
      - series: everytoken_tenant_slo_requests_total{instance="b", tenant="chat", result="missed"}
        values: 0+15x60
      - series: everytoken_tenant_slo_requests_total{instance="b", tenant="batch", result="missed"}
        values: 0+5x60
      - series: everytoken_trace_dir_info{instance="b", path="/my traces"}
        values: 1x120
      - series: everytoken_trace_dir_info{instance="a", path="/other"}
        values: 1x120
    alert_rule_test:
      - alertname: EverytokenSloBurnFast
        eval_time: 60m
        exp_alerts:
          - exp_labels: {instance: b, model: m, severity: critical}
            exp_annotations:
              summary: 100% of requests to m on b missed the SLO in the last 1h
              worst_tenant: chat
              command: everytoken explain '/my traces' --since 1h
              runbook_url: docs/runbook.md#requests-miss-the-slo
      - {alertname: EverytokenSloBurnFast, eval_time: 66m}

  - name: a small tenant misses half the time on a replica that looks well
    interval: 1m
    input_series:
      - series: everytoken_slo_requests_total{instance="a", model="m", result="met"}
        values: 0+101x120
      - series: everytoken_slo_requests_total{instance="a", model="m", result="missed"}
        values: 0+1x60 60x60
      - series: everytoken_tenant_slo_requests_total{instance="a", tenant="big", result="met"}
        values: 0+100x120
      - series: everytoken_tenant_slo_requests_total{instance="a", tenant="small", result="met"}
        values: 0+1x120
      - series: everytoken_tenant_slo_requests_total{instance="a", tenant="small", result="missed"}
        values: 0+1x60 60x60
    alert_rule_test:
      - {alertname: EverytokenSloBurnFast, eval_time: 60m}
      - alertname: EverytokenTenantSloBurn
        eval_time: 60m
        exp_alerts:
          - exp_labels: {instance: a, tenant: small, severity: warning}
            exp_annotations:
              summary: 50% of the requests of small on a missed the SLO in the last 1h
              command: everytoken explain TRACE_DIR --since 1h
              runbook_url: docs/runbook.md#requests-miss-the-slo
      - {alertname: EverytokenTenantSloBurn, eval_time: 66m}

  - name: a new tenant's first requests all miss before a scrape, and an old one's missed long ago
    interval: 1m
    input_series:
      - series: everytoken_tenant_slo_requests_total{instance="a", tenant="(none)", result="missed"}
        values: 0x60
      - series: everytoken_tenant_slo_requests_total{instance="a", tenant="old", result="missed"}
        values: 9x60
      - series: everytoken_tenant_slo_requests_total{instance="a", tenant="new", result="missed"}
        values: _x10 5x50
    alert_rule_test:
      - {alertname: EverytokenTenantSloBurn, eval_time: 3m}
      - alertname: EverytokenTenantSloBurn
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, tenant: new, severity: warning}
            exp_annotations:
              summary: 100% of the requests of new on a missed the SLO in the last 1h
              command: everytoken explain TRACE_DIR --since 1h
              runbook_url: docs/runbook.md#requests-miss-the-slo
      - {alertname: EverytokenTenantSloBurn, eval_time: 16m}

  - name: a tenth of requests miss
    interval: 1m
    input_series:
      - series: everytoken_slo_requests_total{instance="a", model="m", result="met"}
        values: 0+90x420
      - series: everytoken_slo_requests_total{instance="a", model="m", result="missed"}
        values: 0+10x360 3600x60
    alert_rule_test:
      - alertname: EverytokenSloBurnSlow
        eval_time: 6h
        exp_alerts:
          - exp_labels: {instance: a, model: m, severity: warning}
            exp_annotations:
              summary: 10% of requests to m on a missed the SLO in the last 6h
              worst_tenant: not known
              command: everytoken explain TRACE_DIR --since 1h
              runbook_url: docs/runbook.md#requests-miss-the-slo
      - {alertname: EverytokenSloBurnFast, eval_time: 6h}
      - {alertname: EverytokenSloBurnSlow, eval_time: 6h31m}

  - name: unknown requests have their own alert, and hide no miss
    interval: 1m
    input_series:
      - series: everytoken_slo_requests_total{instance="a", model="m", result="unknown"}
        values: 0+19x20
      - series: everytoken_slo_requests_total{instance="a", model="m", result="missed"}
        values: 0+1x20
      - series: everytoken_tenant_slo_requests_total{instance="a", tenant="agent", result="unknown"}
        values: 0+19x20
      - series: everytoken_slo_requests_total{instance="b", model="m", result="unknown"}
        values: 0+1x20
      - series: everytoken_slo_requests_total{instance="b", model="m", result="met"}
        values: 0+19x20
    alert_rule_test:
      - {alertname: EverytokenSloUnknown, eval_time: 35m}
      - alertname: EverytokenSloUnknown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: 95% of requests to a may have missed the SLO, and cannot be judged
              worst_tenant: agent
              command: everytoken explain TRACE_DIR --since 1h
              runbook_url: docs/runbook.md#requests-cannot-be-judged
      - alertname: EverytokenSloBurnFast
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: a, model: m, severity: critical}
            exp_annotations:
              summary: 100% of requests to m on a missed the SLO in the last 1h
              worst_tenant: not known
              command: everytoken explain TRACE_DIR --since 1h
              runbook_url: docs/runbook.md#requests-miss-the-slo

  - name: a short spike in a healthy hour
    interval: 1m
    input_series:
      - series: everytoken_slo_requests_total{instance="a", model="m", result="met"}
        values: 0+100x120
      - series: everytoken_slo_requests_total{instance="a", model="m", result="missed"}
        values: 0x100 50+50x5 300x14
    alert_rule_test:
      - {alertname: EverytokenSloBurnFast, eval_time: 106m}
      - {alertname: EverytokenSloBurnSlow, eval_time: 120m}

  - name: the only request to an idle service fails
    interval: 1m
    input_series:
      - series: everytoken_slo_requests_total{instance="a", model="m", result="missed"}
        values: 0x9 1x50
      - series: everytoken_requests_total{instance="a", model="m", outcome="engine_error"}
        values: 0x9 1x50
    alert_rule_test:
      - {alertname: EverytokenSloBurnFast, eval_time: 13m}
      - {alertname: EverytokenSloBurnSlow, eval_time: 30m}
      - {alertname: EverytokenErrors, eval_time: 13m}

  - name: a fails, b fails rarely, and c has careless clients
    interval: 1m
    input_series:
      - series: everytoken_requests_total{instance="a", outcome="ok"}
        values: 0+94x20
      - series: everytoken_requests_total{instance="a", outcome="engine_error"}
        values: 0+1x20
      - series: everytoken_failures_total{instance="a", outcome="engine_error"}
        values: 0+1x20
      - series: everytoken_requests_total{instance="a", outcome="timeout"}
        values: 0+2x20
      - series: everytoken_failures_total{instance="a", outcome="timeout"}
        values: 0+2x20
      - series: everytoken_requests_total{instance="a", outcome="rejected"}
        values: 0+3x20
      - series: everytoken_failures_total{instance="a", outcome="rejected"}
        values: 0+3x20
      - series: everytoken_tenant_failures_total{instance="a", tenant="chat", outcome="rejected"}
        values: 0+3x20
      - series: everytoken_tenant_requests_total{instance="a", tenant="batch", outcome="ok"}
        values: 0+94x20
      - series: everytoken_requests_total{instance="b", outcome="ok"}
        values: 0+199x20
      - series: everytoken_requests_total{instance="b", outcome="engine_error"}
        values: 0+1x20
      - series: everytoken_failures_total{instance="b", outcome="engine_error"}
        values: 0+1x20
      - series: everytoken_requests_total{instance="c", outcome="client_error"}
        values: 0+50x20
      - series: everytoken_requests_total{instance="c", outcome="timeout"}
        values: 0+50x20
      - series: everytoken_failures_total{instance="c", outcome="timeout"}
        values: 0+0x20
      - series: everytoken_requests_total{instance="c", outcome="cancelled"}
        values: 0+50x20
    alert_rule_test:
      - alertname: EverytokenErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: 6% of requests to a failed
              worst_tenant: chat
              command: everytoken report TRACE_DIR --since 1h
              runbook_url: docs/runbook.md#requests-fail
      - {alertname: EverytokenCutStreams, eval_time: 15m}

  - name: a stream is cut, and later the proxy restarts
    interval: 1m
    input_series:
      - series: everytoken_requests_total{instance="a", outcome="truncated"}
        values: 0x4 1x20 0x10
      - series: everytoken_tenant_requests_total{instance="a", tenant="chat", outcome="truncated"}
        values: 0x4 1x20 0x10
    alert_rule_test:
      - alertname: EverytokenCutStreams
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: The engine behind a cut streams off before their end
              worst_tenant: chat
              command: everytoken report TRACE_DIR --since 1h
              runbook_url: docs/runbook.md#requests-fail
      - {alertname: EverytokenCutStreams, eval_time: 20m}
      - {alertname: EverytokenCutStreams, eval_time: 30m}

  - name: a's engine dies and returns, and b's never loads
    interval: 1m
    input_series:
      - series: everytoken_engine_up{instance="a"}
        values: 1x4 0x4 1x40
      - series: everytoken_engine_up{instance="b"}
        values: 0x50
      - series: process_start_time_seconds{instance="a"}
        values: 0x50
      - series: process_start_time_seconds{instance="b"}
        values: 0x50
    alert_rule_test:
      - {alertname: EverytokenEngineDown, eval_time: 5m}
      - alertname: EverytokenEngineDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: The proxy at a cannot reach its engine
              runbook_url: docs/runbook.md#an-engine-or-a-proxy-is-down
      - {alertname: EverytokenEngineDown, eval_time: 25m}
      - alertname: EverytokenEngineDown
        eval_time: 35m
        exp_alerts:
          - exp_labels: {instance: b, severity: critical}
            exp_annotations:
              summary: The proxy at b cannot reach its engine
              runbook_url: docs/runbook.md#an-engine-or-a-proxy-is-down

  - name: a proxy goes away, and another has an engine without metrics
    interval: 1m
    input_series:
      - series: up{job="everytoken", instance="a"}
        values: 1x4 0x4
      - series: up{job="everytoken-engine", instance="b"}
        values: 0x9
    alert_rule_test:
      - {alertname: EverytokenProxyDown, eval_time: 4m}
      - alertname: EverytokenProxyDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: everytoken, instance: a, severity: critical}
            exp_annotations:
              summary: Prometheus cannot scrape the proxy at a
              runbook_url: docs/runbook.md#an-engine-or-a-proxy-is-down

  - name: a keeps missing events, and b once did
    interval: 1m
    input_series:
      - series: everytoken_measuring_misses_total{instance="a"}
        values: 0+3x20
      - series: everytoken_measuring_misses_total{instance="b"}
        values: 7x20
    alert_rule_test:
      - {alertname: EverytokenMeasuringMisses, eval_time: 3m}
      - alertname: EverytokenMeasuringMisses
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: The proxy at a forwards events that it cannot measure
              runbook_url: docs/runbook.md#events-go-unmeasured
