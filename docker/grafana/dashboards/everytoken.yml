apiVersion: 1
providers:
  - name: everytoken
    type: file
    options:
      path: /etc/grafana/dashboards
