apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "dsas.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "dsas.selector" . | nindent 6 }}
