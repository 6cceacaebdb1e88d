# The dashboard and the rules rely on the job name `everytoken`, and on a proxy and its engine
# having the same `instance`. List every proxy in both jobs.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: everytoken
    static_configs: &proxies
      - targets: [proxy:8000]

  - job_name: everytoken-engine
    metrics_path: /metrics/engine
    static_configs: *proxies
