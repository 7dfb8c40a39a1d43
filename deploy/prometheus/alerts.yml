groups:
  - name: dsas
    rules:
      - alert: DsasDown
        expr: up{job="dsas"} == 0 or absent(up{job="dsas"})
        for: 2m
        labels: {severity: critical}
        annotations: {summary: A server cannot be scraped or none was found.}

      # A stopped container leaves discovery, so it is never seen to be down.
      - alert: DsasServerLost
        expr: count(up{job="dsas"}) < count(up{job="dsas"} offset 30m)
        for: 5m
        labels: {severity: warning}
        annotations: {summary: There are fewer servers than half an hour ago.}

      - alert: DsasErrors
        expr: |
          sum by (instance) (rate(dsas_requests_total{outcome="failed"}[5m]))
            / sum by (instance) (rate(dsas_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 1% of requests fail inside the server.}

      - alert: DsasQueueing
        expr: |
          max by (instance) (avg_over_time(vllm:num_requests_waiting[5m])) > 4
            or sum by (instance) (rate(dsas_requests_total{outcome="overloaded"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Requests keep waiting or are turned away. Add a replica.}

      # A minute suits a CPU. On a GPU, try 2 seconds.
      - alert: DsasSlowFirstToken
        expr: histogram_quantile(0.95, sum by (instance, le) (rate(dsas_time_to_first_token_seconds_bucket[5m]))) > 60
        for: 10m
        labels: {severity: warning}
        annotations: {summary: One request in twenty waits too long for its first token.}

      - alert: DsasCacheFull
        expr: avg_over_time(vllm:kv_cache_usage_perc[5m]) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Running requests fill the cache. Raise --cache-size or add a replica.}
