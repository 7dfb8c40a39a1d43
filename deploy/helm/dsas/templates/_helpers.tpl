{{- define "dsas.selector" -}}
app.kubernetes.io/name: dsas
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "dsas.metadata" -}}
name: {{ .Release.Name | quote }}
labels:
  {{- include "dsas.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
