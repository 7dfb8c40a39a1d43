apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    # Rates span at least four times this. A CPU finishes few requests, so that is longer than the scrapes need.
    jsonData: {timeInterval: 15s}
