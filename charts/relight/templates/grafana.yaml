{{- /* ConfigMaps with the labels that the sidecars of Grafana's chart look for. */}}
{{- $grafana := .Values.monitoring.grafana }}
{{- $namespace := $grafana.namespace | default .Release.Namespace }}
{{- if $grafana.dashboards }}
{{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: relight-dashboard-{{ base $path | trimSuffix ".json" }}
  namespace: {{ quote $namespace }}
  labels: {{- include "relight.monitoringLabels" (list $ (dict "grafana_dashboard" "1")) | nindent 4 }}
data:
  relight-{{ base $path }}: {{ $.Files.Get $path | fromJson | toRawJson | quote }}
{{- end }}
{{- end }}
{{- if $grafana.alerts }}
{{- $rules := include "relight.alerts" . | fromYamlArray }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: relight-alerts
  namespace: {{ quote $namespace }}
  labels: {{- include "relight.monitoringLabels" (list . (dict "grafana_alert" "1")) | nindent 4 }}
data:
  relight-alerts.yaml: |
    apiVersion: 1
    {{- /* Grafana keeps a provisioned rule that a later file merely leaves out. */}}
    deleteRules: {{- if not .Values.monitoring.alerts.disabled }} []{{ end }}
      {{- range .Values.monitoring.alerts.disabled }}
      - {orgId: 1, uid: {{ quote . }}}
      {{- end }}
    groups:
      - orgId: 1
        name: relight
        folder: Relight
        interval: 30s
        rules: {{- if not $rules }} []{{ end }}
          {{- range $rules }}
          - uid: {{ .alert }}
            title: {{ .alert }}
            for: {{ .for }}
            labels: {{ toRawJson .labels }}
            annotations: {{ toRawJson .annotations }}
            # As in Prometheus, a rule fires for each series that its query returns, whatever the value.
            noDataState: OK
            execErrState: Error
            condition: B
            data:
              - refId: A
                datasourceUid: {{ quote $grafana.datasourceUid }}
                relativeTimeRange: {from: 600, to: 0}
                model: {refId: A, instant: true, range: false, expr: {{ toRawJson .expr }}}
              - refId: B
                datasourceUid: __expr__
                relativeTimeRange: {from: 0, to: 0}
                model: {refId: B, type: math, expression: "is_number($A)", datasource: {type: __expr__, uid: __expr__}}
          {{- end }}
{{- end }}
