# docker compose up                       the server, Prometheus and Grafana
# docker compose --profile replicas up    also more servers, and HAProxy in front of them all
name: dsas

x-environment: &environment
  DSAS_MODEL: ${DSAS_MODEL:-}
  DSAS_QUANT: ${DSAS_QUANT:-}
  DSAS_THREADS: ${DSAS_THREADS:-}
  DSAS_CACHE_SIZE: ${DSAS_CACHE_SIZE:-}
  DSAS_PROFILE: ${DSAS_PROFILE:-}
  DSAS_SCORER: ${DSAS_SCORER:-}
  DSAS_DEFAULT_MODE: ${DSAS_DEFAULT_MODE:-}
  DSAS_API_KEY: ${DSAS_API_KEY:-}
  DSAS_OTLP_ENDPOINT: ${DSAS_OTLP_ENDPOINT:-}
  HF_TOKEN: ${HF_TOKEN:-}
  # Every port below is published on loopback only. Set DSAS_API_KEY before you change that.
  DSAS_ALLOW_ANONYMOUS: "true"
  DSAS_ALLOWED_HOST: dsas,haproxy
  DSAS_LOG_FORMAT: json
  # Longer than HAProxy takes to see /ready fail.
  DSAS_DRAIN_DELAY: "3"

x-server: &server
  image: dsas:0.1.0
  command: [serve]
  environment: *environment
  volumes: [models:/models]
  # Prometheus and HAProxy find every server under this name.
  networks: {default: {aliases: [servers]}}
  read_only: true
  cap_drop: [ALL]
  restart: unless-stopped
  # The drain delay, and the drain timeout of 120 s.
  stop_grace_period: 130s

services:
  dsas:
    <<: *server
    build: {context: .., dockerfile: docker/cpu.Dockerfile}
    pull_policy: build
    ports: ["127.0.0.1:8000:8000"]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: [./prometheus:/etc/prometheus:ro, prometheus:/prometheus]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.1
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Anyone on this machine may look. There is no account, and so no password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/latency.json
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    restart: unless-stopped

  replica:
    <<: *server
    profiles: [replicas]
    pull_policy: never
    environment:
      <<: *environment
      # Left to itself, each server would count on the same free memory.
      DSAS_CACHE_SIZE: ${DSAS_CACHE_SIZE:-2GiB}
    deploy: {replicas: "${EXTRA_REPLICAS:-1}"}
    # The first server downloads the model for all.
    depends_on: {dsas: {condition: service_healthy}}

  haproxy:
    image: haproxy:3.2.6-alpine
    profiles: [replicas]
    ports: ["127.0.0.1:8080:8080"]
    volumes: [./haproxy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro]
    restart: unless-stopped

volumes:
  models:
  prometheus:
