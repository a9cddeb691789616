{{- define "relight.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion }}
{{- /* A values file makes a float of a tag that is all digits. */}}
{{- .Values.image.repository }}:{{ kindIs "string" $tag | ternary $tag (int64 $tag) }}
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
{{- $config := pick .Values "faults" "fabric" "quarantine" "prometheus" | deepCopy }}
{{- /* YAML and --set both read an unquoted True as a boolean. */}}
{{- range $config.quarantine.nodeConditions }}
{{- if hasKey . "status" }}{{ $_ := set . "status" (toString .status | title) }}{{ end }}
{{- end }}
{{- toYaml $config }}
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
