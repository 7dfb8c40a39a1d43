# docker compose -f compose.yaml -f compose.upstream.yaml up
# Only the scorer runs here. DSAS_UPSTREAM generates the answers, and DSAS_MODEL is its model's name.
x-upstream: &upstream
  environment:
    DSAS_UPSTREAM: ${DSAS_UPSTREAM:?set it to the engine's URL, such as http://host.docker.internal:8001/v1}
    DSAS_UPSTREAM_API_KEY: ${DSAS_UPSTREAM_API_KEY:-}
    DSAS_UPSTREAM_TIMEOUT: ${DSAS_UPSTREAM_TIMEOUT:-}
    DSAS_MODEL: ${DSAS_MODEL:?set it to the name of the engine's model}
  # For an engine on this machine. It must listen on the Docker bridge, and not only on loopback.
  extra_hosts: ["host.docker.internal:host-gateway"]

services:
  dsas: *upstream
  replica: *upstream
