image:
  repository: proberoute # build the Dockerfile and push it to your own registry
  tag: "" # empty: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# router.yaml. A change rolls the pods.
config:
  backends:
    - {name: cheap, base_url: "https://api.openai.com/v1", model: gpt-5.4-mini}
    - {name: strong, base_url: "https://api.openai.com/v1", model: gpt-5.5}

# A volume that holds a trained probe, such as {persistentVolumeClaim: {claimName: probe}}. Empty: the starter.
probeVolume: {}

# The Secret whose entries become the gateway's environment: the backends' keys, and PROBEROUTE_API_KEYS
# unless config.keys names the clients.
existingSecret: proberoute-keys
# Or give the entries here, and the chart makes the Secret. Helm then keeps them in its release record.
secrets: {}
# A Secret with an entry for each of config.keys, under its name. A key with no key_env or key_file reads it.
keysSecret: ""
# Further variables, as in a pod spec.
env: []

# Records, feedback, spend and conversation pins.
store:
  # The Secret whose entry holds postgresql://USER:PASSWORD@HOST/DATABASE. Several replicas need it.
  postgres: {secret: "", key: url}
  # Without PostgreSQL: the volume for SQLite. It must be a local disk, not NFS.
  volume:
    size: 10Gi
    storageClass: "" # empty: the cluster's default
    existingClaim: ""

workers: 2
replicas: 1
# Empty: a core and 640 MiB requested for each worker, and no limits.
resources: {}
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  cpuPercent: 60
disruptionBudget:
  enabled: true
  maxUnavailable: 1

service:
  type: ClusterIP
  port: 8000
  sessionAffinity: ClientIP # a replica knows whose prompt cache it left warm, and the others do not
  annotations: {}

podAnnotations: {}
nodeSelector: {}
tolerations: []

# These two need the Prometheus Operator. Give them the labels that your Prometheus selects.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
alerts:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's dashboard sidecar.
dashboards:
  enabled: true
  labels: {grafana_dashboard: "1"}

# Run the encoder on vLLM, and point the gateway at it.
encoder:
  enabled: false
  image: vllm/vllm-openai:v0.32.0
  replicas: 1
  maxModelLen: 1024 # what `proberoute export encoder` prints
  extraArgs: []
  resources:
    requests: {cpu: 2, memory: 8Gi}
    limits: {nvidia.com/gpu: 1}
  nodeSelector: {}
  tolerations: []
