apiVersion: v1
kind: ConfigMap
metadata:
  name: relight-config
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "relight.labels" . | nindent 4 }}
data:
  config.yaml: | {{- include "relight.config" . | nindent 4 }}
