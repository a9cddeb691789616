{{- define "relight.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "relight.labels" -}}
app.kubernetes.io/name: relight
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the component's name. */}}
{{- define "relight.selector" -}}
app.kubernetes.io/name: relight
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "relight.config" -}}
{{ pick .Values "faults" "fabric" "quarantine" "prometheus" | toYaml }}
{{- end }}

{{- define "relight.podAnnotations" -}}
{{ merge (dict "checksum/config" (include "relight.config" . | sha256sum)) .Values.podAnnotations | toYaml }}
{{- end }}

{{- define "relight.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 120
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 3
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}
