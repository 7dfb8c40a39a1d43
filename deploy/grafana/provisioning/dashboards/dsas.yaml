apiVersion: 1
providers:
  - name: dsas
    type: file
    options: {path: /etc/grafana/dashboards}
