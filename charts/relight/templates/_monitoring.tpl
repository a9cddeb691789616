{{/* Takes the root and a kind of the Prometheus Operator. Gives "true" where that object is wanted. */}}
{{- define "relight.wanted" -}}
{{- $root := first . }}
{{- $choice := get $root.Values.monitoring (untitle (last .)) | toString }}
{{- $served := $root.Capabilities.APIVersions.Has (print "monitoring.coreos.com/v1/" (last .)) }}
{{- if or (eq $choice "true") (and (eq $choice "auto") $served) }}true{{ end }}
{{- end }}

{{/* Takes the root and more labels, which win. */}}
{{- define "relight.monitoringLabels" -}}
{{- $labels := include "relight.labels" (first .) | fromYaml }}
{{- range $name, $value := last . }}{{ $_ := set $labels $name (toString $value) }}{{ end }}
{{- toYaml $labels }}
{{- end }}

{{/* The enabled alerts, as the items of a Prometheus rule group. */}}
{{- define "relight.alerts" -}}
{{- $settings := .Values.monitoring.alerts }}
{{- $text := .Files.Get "files/alerts.yaml" }}
{{- range $name, $value := omit $settings "disabled" "runbookUrl" }}
{{- $text = replace (printf "<%s>" $name) (toString $value) $text }}
{{- end }}
{{- $known := list }}
{{- $rules := list }}
{{- range fromYamlArray $text }}
{{- $known = append $known .alert }}
{{- $notes := dict "summary" .summary "description" (printf "See %s in Relight's docs/runbooks.md." .alert) }}
{{- if $settings.runbookUrl }}{{ $_ := set $notes "runbook_url" (print $settings.runbookUrl "#" (lower .alert)) }}{{ end }}
{{- if not (has .alert $settings.disabled) }}
{{- $rules = append $rules (dict "alert" .alert "expr" .expr "for" .for "labels" (dict "severity" .severity) "annotations" $notes) }}
{{- end }}
{{- end }}
{{- range $settings.disabled }}
{{- if not (has . $known) }}{{ fail (printf "monitoring.alerts.disabled: there is no alert %q; there are %s" . (join ", " $known)) }}{{ end }}
{{- end }}
{{- toYaml $rules }}
{{- end }}
