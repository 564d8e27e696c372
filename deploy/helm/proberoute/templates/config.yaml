{{- $config := deepCopy .Values.config }}
{{- include "proberoute.restoreNames" $config }}
{{- if .Values.probeVolume }}
{{- $_ := set $config "probe" ($config.probe | default "/probe") }}
{{- end }}
{{- if .Values.encoder.enabled }}
{{- $_ := set $config "encoder" (dict "base_url" (printf "http://%s-encoder:8100" (include "proberoute.name" .))) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "proberoute.name" . }}
  labels: {{- include "proberoute.gateway" . | nindent 4 }}
data:
  router.yaml: | {{- toYaml $config | nindent 4 }}
{{- with .Values.secrets }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "proberoute.name" $ }}
  labels: {{- include "proberoute.gateway" $ | nindent 4 }}
data:
  {{- range $variable, $key := . }}
  {{ $variable }}: {{ b64enc $key | quote }}
  {{- end }}
{{- end }}
