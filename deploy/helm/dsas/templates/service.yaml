apiVersion: v1
kind: Service
metadata:
  {{- include "dsas.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "dsas.selector" . | nindent 4 }}
  ports: [{name: http, port: 8000, targetPort: http}]
