{{- if not (or .Values.apiKey.secret .Values.allowAnonymous) }}
{{- fail "set apiKey.secret, or allowAnonymous=true" }}
{{- end }}
{{- $host := printf "%s.%s" .Release.Name .Release.Namespace }}
{{- $env := dict
  "DSAS_MODEL" .Values.model
  "DSAS_LOG_FORMAT" "json"
  "DSAS_DRAIN_DELAY" .Values.drain.delay
  "DSAS_DRAIN_TIMEOUT" .Values.drain.timeout
  "DSAS_ALLOW_ANONYMOUS" .Values.allowAnonymous
  "DSAS_ALLOWED_HOST" (printf "%s,%s,%s.svc,%s.svc.cluster.local" .Release.Name $host $host $host)
  "DSAS_PROFILE" (ternary "" "/profile/profile.json" (empty .Values.profileConfigMap))
  "CUDA_CACHE_PATH" "/models/cuda-cache" }}
{{- range $name, $value := .Values.env }}{{ $_ := set $env $name $value }}{{ end }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.enabled }}{{ $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" 1)) }}{{ end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "dsas.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  # A first start downloads the model.
  progressDeadlineSeconds: 3600
  selector:
    matchLabels:
      {{- include "dsas.selector" . | nindent 6 }}
  strategy:
    # There may be no spare card for an extra pod.
    rollingUpdate: {{ ternary "{maxSurge: 0, maxUnavailable: 1}" "{maxSurge: 1, maxUnavailable: 0}" .Values.gpu.enabled }}
  template:
    metadata:
      labels:
        {{- include "dsas.selector" . | nindent 8 }}
    spec:
      # A Service named dsas would otherwise set DSAS_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.drain.delay .Values.drain.timeout 10 }}
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      containers:
        - name: dsas
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default (print .Chart.AppVersion (ternary "-cuda" "" .Values.gpu.enabled)) }}"
          args: [serve]
          ports: [{name: http, containerPort: 8000}]
          env:
            {{- range $name, $value := $env }}
            - {name: {{ $name }}, value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}}
            {{- end }}
            {{- range $name, $from := dict "DSAS_API_KEY" .Values.apiKey "HF_TOKEN" .Values.hubToken }}
            {{- if $from.secret }}
            - name: {{ $name }}
              valueFrom: {secretKeyRef: {name: {{ quote $from.secret }}, key: {{ quote $from.key }}}}
            {{- end }}
            {{- end }}
          # The port opens before the model loads, so no start-up probe is needed.
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 3, timeoutSeconds: 3}
          resources: {{ toJson $resources }}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: models, mountPath: /models}
            {{- if .Values.profileConfigMap }}
            - {name: profile, mountPath: /profile}
            {{- end }}
      volumes:
        {{- if .Values.modelsClaim }}
        - {name: models, persistentVolumeClaim: {claimName: {{ quote .Values.modelsClaim }}}}
        {{- else }}
        - {name: models, emptyDir: {}}
        {{- end }}
        {{- with .Values.profileConfigMap }}
        - {name: profile, configMap: {name: {{ quote . }}}}
        {{- end }}
