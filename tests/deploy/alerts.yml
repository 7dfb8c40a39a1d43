# For `promtool test rules`. In each test, the alert fires for the instance "bad" and not for "good".
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="dsas", instance="bad"}', values: 0x30}
      - {series: 'up{job="dsas", instance="good"}', values: 1x30}
    alert_rule_test:
      - {alertname: DsasDown, eval_time: 1m}
      - alertname: DsasDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, job: dsas}
            exp_annotations: {summary: A server cannot be scraped or none was found.}

  - interval: 1m
    input_series:
      - {series: 'dsas_requests_total{outcome="failed", instance="bad"}', values: 0+2x30}
      - {series: 'dsas_requests_total{outcome="failed", instance="good"}', values: 0+1x30}
      - {series: 'dsas_requests_total{outcome="ok", instance="bad"}', values: 0+98x30}
      - {series: 'dsas_requests_total{outcome="ok", instance="good"}', values: 0+199x30}
    alert_rule_test:
      - {alertname: DsasErrors, eval_time: 1m}
      - alertname: DsasErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations: {summary: Over 1% of requests fail inside the server.}

  - interval: 1m
    input_series:
      - {series: 'vllm:num_requests_waiting{instance="bad"}', values: 5x30}
      - {series: 'vllm:num_requests_waiting{instance="good"}', values: 3x30}
    alert_rule_test:
      - {alertname: DsasQueueing, eval_time: 1m}
      - alertname: DsasQueueing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: Requests keep waiting or are turned away. Add a replica.}

  - interval: 1m
    input_series:
      - {series: 'dsas_requests_total{outcome="overloaded", instance="bad"}', values: 0+1x30}
      - {series: 'dsas_requests_total{outcome="overloaded", instance="good"}', values: 7x30}
    alert_rule_test:
      - {alertname: DsasQueueing, eval_time: 1m}
      - alertname: DsasQueueing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: Requests keep waiting or are turned away. Add a replica.}

  - interval: 1m
    input_series:
      - {series: 'dsas_time_to_first_token_seconds_bucket{le="60", instance="bad"}', values: 0+90x30}
      - {series: 'dsas_time_to_first_token_seconds_bucket{le="60", instance="good"}', values: 0+99x30}
      - {series: 'dsas_time_to_first_token_seconds_bucket{le="120", instance="bad"}', values: 0+100x30}
      - {series: 'dsas_time_to_first_token_seconds_bucket{le="120", instance="good"}', values: 0+100x30}
      - {series: 'dsas_time_to_first_token_seconds_bucket{le="+Inf", instance="bad"}', values: 0+100x30}
      - {series: 'dsas_time_to_first_token_seconds_bucket{le="+Inf", instance="good"}', values: 0+100x30}
    alert_rule_test:
      - {alertname: DsasSlowFirstToken, eval_time: 1m}
      - alertname: DsasSlowFirstToken
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: One request in twenty waits too long for its first token.}

  - interval: 1m
    input_series:
      - {series: 'vllm:kv_cache_usage_perc{instance="bad"}', values: 0.95x30}
      - {series: 'vllm:kv_cache_usage_perc{instance="good"}', values: 0.85x30}
    alert_rule_test:
      - {alertname: DsasCacheFull, eval_time: 1m}
      - alertname: DsasCacheFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: Running requests fill the cache. Raise --cache-size or add a replica.}

  - interval: 1m
    input_series:
      - {series: 'up{job="dsas", instance="bad"}', values: 1x40 stale}
      - {series: 'up{job="dsas", instance="good"}', values: 1x60}
    alert_rule_test:
      - {alertname: DsasServerLost, eval_time: 39m}
      - alertname: DsasServerLost
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: There are fewer servers than half an hour ago.}
