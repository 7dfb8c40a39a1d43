{{- if .Values.inferencePool.enabled }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "dsas.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "dsas.selector" . | nindent 6 }}
  targetPorts: [{number: 8000}]
  endpointPickerRef:
    name: {{ quote .Values.inferencePool.picker.name }}
    port: {number: {{ .Values.inferencePool.picker.port }}}
    failureMode: FailOpen
{{- end }}
