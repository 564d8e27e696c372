{{/* It always holds "proberoute": it becomes Prometheus's job, by which an alert finds the gateway. */}}
{{- define "proberoute.name" -}}
{{- $release := .Release.Name | trunc 40 | trimSuffix "-" -}}
{{- contains "proberoute" $release | ternary $release (printf "%s-proberoute" $release) -}}
{{- end }}

{{- define "proberoute.release" -}}
app.kubernetes.io/name: proberoute
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "proberoute.gateway" -}}
{{ include "proberoute.release" . }}
app.kubernetes.io/component: gateway
{{- end }}

{{- define "proberoute.encoder" -}}
{{ include "proberoute.release" . }}
app.kubernetes.io/component: encoder
{{- end }}

{{- define "proberoute.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "proberoute.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
