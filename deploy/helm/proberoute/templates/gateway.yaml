{{- $name := include "proberoute.name" . }}
{{- $postgres := .Values.store.postgres }}
{{- $workers := int .Values.workers }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "proberoute.gateway" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    {{- if $postgres.secret }}
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
    {{- else }}
    type: Recreate # a second pod could not attach the volume, and the roll-out would wait for ever
    {{- end }}
  selector:
    matchLabels: {{- include "proberoute.gateway" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "proberoute.gateway" . | nindent 8 }}
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/config.yaml") . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "proberoute.pod" . | nindent 6 }}
      # preStop, the drain, and the last write to the store
      terminationGracePeriodSeconds: {{ dig "faults" "drain_s" 600 .Values.config | ceil | add 30 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "proberoute.gateway" . | nindent 14 }}
      containers:
        - name: gateway
          {{- include "proberoute.container" . | nindent 10 }}
          args:
            - serve
            - --config=/etc/proberoute/router.yaml
            - --host=0.0.0.0
            - --workers={{ $workers }}
          env:
            # Otherwise the encoder starts a thread for each of the node's cores.
            - {name: OMP_NUM_THREADS, value: "1"}
            {{- if $postgres.secret }}
            - name: PROBEROUTE_STORE
              valueFrom:
                secretKeyRef: {name: {{ quote $postgres.secret }}, key: {{ quote $postgres.key }}}
            {{- else }}
            - {name: PROBEROUTE_DATA, value: /data}
            {{- end }}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          envFrom:
            - secretRef: {name: {{ empty .Values.secrets | ternary .Values.existingSecret $name | quote }}}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop: # the Service goes on sending for a moment after a pod is told to stop
              exec: {command: [sleep, "10"]}
          {{- $usual := dict "requests" (dict "cpu" (toString $workers) "memory" (printf "%dMi" (mul 640 $workers))) }}
          resources: {{ .Values.resources | default $usual | toJson }}
          volumeMounts:
            - {name: config, mountPath: /etc/proberoute, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if not $postgres.secret }}
            - {name: store, mountPath: /data}
            {{- end }}
            {{- if .Values.keysSecret }}
            - {name: keys, mountPath: /keys, readOnly: true}
            {{- end }}
            {{- if .Values.probeVolume }}
            - {name: probe, mountPath: /probe, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: tmp, emptyDir: {}}
        {{- if not $postgres.secret }}
        - name: store
          persistentVolumeClaim: {claimName: {{ .Values.store.volume.existingClaim | default (print $name "-store") | quote }}}
        {{- end }}
        {{- with .Values.keysSecret }}
        - {name: keys, secret: {secretName: {{ quote . }}, defaultMode: 288}} # 0440
        {{- end }}
        {{- with .Values.probeVolume }}
        - {{ merge (dict "name" "probe") . | toJson }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "proberoute.gateway" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  sessionAffinity: {{ .Values.service.sessionAffinity }}
  selector: {{- include "proberoute.gateway" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
