# List each proxy once, by its clients' port and its --metrics-port. The dashboard and the rules
# rely on the job name `everytoken`, and on a proxy and its engine having the same `instance`.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: everytoken
    static_configs: &proxies
      - {targets: ["proxy:8000"], labels: {__metrics_address: "proxy:8092"}}
    # Only the metrics port has the tenants' series.
    relabel_configs:
      - {source_labels: [__address__], target_label: instance}
      - {source_labels: [__metrics_address], regex: (.+), target_label: __address__}

  - job_name: everytoken-engine
    metrics_path: /metrics/engine
    static_configs: *proxies
