# The objective is that 99% of judged requests meet --slo-ttft and --slo-tpot, so the error
# budget is 0.01. The least counts keep one bad request to an idle service from paging anyone.
groups:
  - name: everytoken-slo
    rules:
      - record: model:everytoken_slo_missed:ratio_rate5m
        expr: |
          sum by (model) (rate(everytoken_slo_requests_total{result="missed"}[5m]))
            / (sum by (model) (rate(everytoken_slo_requests_total[5m])) > 0)

      - record: model:everytoken_slo_missed:ratio_rate30m
        expr: |
          sum by (model) (rate(everytoken_slo_requests_total{result="missed"}[30m]))
            / (sum by (model) (rate(everytoken_slo_requests_total[30m])) > 0)

      - record: model:everytoken_slo_missed:ratio_rate1h
        expr: |
          sum by (model) (rate(everytoken_slo_requests_total{result="missed"}[1h]))
            / (sum by (model) (rate(everytoken_slo_requests_total[1h])) > 0)

      - record: model:everytoken_slo_missed:ratio_rate6h
        expr: |
          sum by (model) (rate(everytoken_slo_requests_total{result="missed"}[6h]))
            / (sum by (model) (rate(everytoken_slo_requests_total[6h])) > 0)

      # At this rate, 2% of a 30-day budget goes in 1h. The short window ends the alert soon
      # after the misses stop.
      - alert: EverytokenSloBurnFast
        expr: |
          model:everytoken_slo_missed:ratio_rate1h > 14.4 * 0.01
            and model:everytoken_slo_missed:ratio_rate5m > 14.4 * 0.01
            and sum by (model) (increase(everytoken_slo_requests_total{result="missed"}[1h])) > 2.5
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests to {{ $labels.model }} missed the SLO
            in the last 1h

      # At this rate, 5% of a 30-day budget goes in 6h. The short window ends the alert soon
      # after the misses stop.
      - alert: EverytokenSloBurnSlow
        expr: |
          model:everytoken_slo_missed:ratio_rate6h > 6 * 0.01
            and model:everytoken_slo_missed:ratio_rate30m > 6 * 0.01
            and sum by (model) (increase(everytoken_slo_requests_total{result="missed"}[6h])) > 2.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests to {{ $labels.model }} missed the SLO
            in the last 6h

  - name: everytoken-health
    rules:
      - alert: EverytokenErrors
        expr: |
          sum by (instance) (
            rate(everytoken_requests_total{outcome=~"engine_error|timeout|rejected"}[10m])
          ) / sum by (instance) (rate(everytoken_requests_total[10m])) > 0.01
            and sum by (instance) (
              increase(everytoken_requests_total{outcome=~"engine_error|timeout|rejected"}[10m])
            ) > 2.5
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.instance }} failed"

      # A healthy engine cuts no stream, so one is enough.
      - alert: EverytokenCutStreams
        expr: |
          sum by (instance) (increase(everytoken_requests_total{outcome="truncated"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: The engine behind {{ $labels.instance }} cut streams off before their end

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

      - alert: EverytokenProxyDown
        expr: up{job="everytoken"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Prometheus cannot scrape the proxy at {{ $labels.instance }}

      - alert: EverytokenMeasuringMisses
        expr: sum by (instance) (increase(everytoken_measuring_misses_total[10m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The proxy at {{ $labels.instance }} forwards events that it cannot measure
