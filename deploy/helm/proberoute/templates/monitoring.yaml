{{- $name := include "proberoute.name" . }}
{{- $labels := include "proberoute.release" . | fromYaml }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ merge (dict) .Values.serviceMonitor.labels $labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "proberoute.gateway" . | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: {{ .Values.serviceMonitor.interval }}}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ merge (dict) .Values.alerts.labels $labels | toJson }}
spec: {{- .Files.Get "alerts.yml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboards
  labels: {{ merge (dict) .Values.dashboards.labels $labels | toJson }}
data:
  {{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
  proberoute-{{ base $path }}: {{ $.Files.Get $path | fromJson | toJson | quote }}
  {{- end }}
{{- end }}
