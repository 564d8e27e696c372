{{- $config := deepCopy .Values.config }}
{{- include "proberoute.restoreNames" $config }}
{{- if .Values.probeVolume }}
{{- $_ := set $config "probe" ($config.probe | default "/probe") }}
{{- end }}
{{- range $name, $key := $config.keys }}
{{- if and $.Values.keysSecret (not $key.key_env) (not $key.key_file) }}
{{- $_ := set $key "key_file" (printf "/keys/%s" $name) }}
{{- end }}
{{- end }}
{{- if and .Values.secrets (not .Values.secrets.PROBEROUTE_API_KEYS) (not $config.keys) }}
{{- fail "the gateway needs client keys: set secrets.PROBEROUTE_API_KEYS, or config.keys" }}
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
