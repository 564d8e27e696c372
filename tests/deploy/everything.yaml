# Chart values that turn on every template.
image: {repository: registry.example.com/proberoute, tag: "7", pullSecrets: [registry]}
config:
  policy: {max_quality_loss: 0.02}
  limits: {requests_per_minute: 6000000}
  store: {keep_days: 30}
  faults: {drain_s: 60.5}
  routes: {support: {policy: {max_quality_loss: 0.005}, verify: false}}
  keys: {support-bot: {route: support}, ci: {key_env: CI_KEY}}
keysSecret: client-keys
probeVolume: {persistentVolumeClaim: {claimName: probe}}
secrets: {PROBEROUTE_API_KEYS: "one,two", OPENAI_API_KEY: sk-test}
env: [{name: NO_PROXY, value: "*"}]
store: {postgres: {secret: router-db}}
workers: 4
autoscaling: {enabled: true}
podAnnotations: {team: platform}
nodeSelector: {pool: cpu}
serviceMonitor: {enabled: true, labels: {release: monitoring}}
alerts: {enabled: true}
encoder:
  enabled: true
  extraArgs: [--gpu-memory-utilization=0.2]
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
