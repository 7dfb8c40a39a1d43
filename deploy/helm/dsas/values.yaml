image:
  # Build it from docker/, and push it where the cluster can pull.
  repository: dsas
  # Default: the chart's appVersion, with -cuda if gpu.enabled.
  tag: ""
  pullSecrets: []

model: HuggingFaceTB/SmolLM2-1.7B-Instruct
replicas: 2

# The Secret that holds the API keys, separated by commas. With an empty name, allowAnonymous must be true.
apiKey: {secret: dsas, key: api-key}
allowAnonymous: false
# The Secret that holds a Hugging Face token, for gated models.
hubToken: {secret: "", key: token}
# A ConfigMap with the key profile.json, from `dsas calibrate`.
profileConfigMap: ""
# Any other flag, such as DSAS_QUANT: int8.
env: {}

# A claim that all replicas can mount, to keep models in. With none, each pod downloads its own.
modelsClaim: ""

# The cache is sized from the memory limit.
resources:
  requests: {cpu: "2", memory: 8Gi}
  limits: {memory: 8Gi}
gpu:
  enabled: false
  runtimeClassName: ""
nodeSelector: {}
tolerations: []

# Seconds: a stopping pod takes requests for `delay`, while endpoints catch up, and then has `timeout` to finish them.
drain: {delay: 10, timeout: 120}

# Needs the Prometheus Operator.
serviceMonitor: {enabled: false, labels: {}}

# Needs an adapter that serves vllm:num_requests_waiting as a metric of pods.
autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 8, waitingPerReplica: 2}

# Needs the Gateway API Inference Extension, and the Service of an endpoint picker.
inferencePool:
  enabled: false
  picker: {name: dsas-epp, port: 9002}
