groups:
  - name: proberoute
    rules:
      - alert: ProberouteDown
        expr: |
          sum by (namespace, job) (up{job=~".*proberoute.*"}) == 0
          or absent(up{job=~".*proberoute.*"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of the gateway answers.
          description: >-
            Look at its log. A config that cannot load stops it with one message.

      - alert: ProberouteRequestsFailing
        expr: |
          (
            sum by (namespace, job) (rate(proberoute_requests_total{status=~"5..|429"}[5m]))
            + sum by (namespace, job) (rate(proberoute_refusals_total{code=~"internal_error|overloaded"}[5m]))
          ) / (
            sum by (namespace, job) (rate(proberoute_requests_total[5m]))
            + sum by (namespace, job) (rate(proberoute_refusals_total{code=~"internal_error|overloaded"}[5m]))
          ) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of requests fail.
          description: >-
            "Failed calls" and "Refusals" on the Operations dashboard say where.

      - alert: ProberouteBackendDown
        expr: |
          min by (namespace, job, backend) (proberoute_backend_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Backend {{ $labels.backend }} keeps failing.
          description: >-
            `proberoute check` tests its URL and its key.

      - alert: ProberouteFallingBack
        expr: |
          sum by (namespace, job) (rate(proberoute_requests_total{reason="fallback"}[5m]))
          / sum by (namespace, job) (rate(proberoute_requests_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 10% of requests fall back to a dearer backend.
          description: >-
            Look for rate limits or time-outs under "Failed calls".

      - alert: ProberouteEncoderNotScoring
        expr: |
          sum by (namespace, job) (rate(proberoute_requests_total{reason=~"overload|encoder_error"}[5m]))
          / sum by (namespace, job) (rate(proberoute_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests go to the reference for want of a prediction.
          description: >-
            For the reason "overload", add cores. For "encoder_error", read the log.

      - alert: ProberouteSlowDecisions
        expr: |
          histogram_quantile(0.99, sum by (namespace, job, le) (rate(proberoute_decision_seconds_bucket[5m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The slowest 1% of decisions take over a second.
          description: >-
            Add workers or replicas, or move the encoder to a GPU.

      - alert: ProberouteConversationsRefused
        expr: |
          sum by (namespace, job) (rate(proberoute_refusals_total{code=~"state_origin_unknown|previous_response_not_found"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Follow-ups reach a replica that does not know their state.
          description: >-
            Keep each client on one replica, or run one replica with more workers.

      - alert: ProberouteReloadRefused
        expr: |
          min by (namespace, job) (proberoute_last_reload_successful) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The config or the probe on disk was refused, and the old one still serves.
          description: >-
            The log's "reload_refused" line has the cause. A restart now would fail.

      - alert: ProberouteLosingMoney
        expr: |
          sum by (namespace, job) (increase(proberoute_cost_usd_total[1h]))
          > 1.05 * sum by (namespace, job) (increase(proberoute_reference_cost_usd_total[1h]))
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Routing costs more than the reference alone would.
          description: >-
            Look for fallbacks, and for wrong prices in the config.

      - alert: ProberoutePromiseAtRisk
        expr: |
          (
            sum by (namespace, job) (increase(proberoute_predicted_right_answers_total{of="reference"}[6h]))
            - sum by (namespace, job) (increase(proberoute_predicted_right_answers_total{of="chosen"}[6h]))
          ) / (sum by (namespace, job) (increase(proberoute_scored_answers_total[6h])) >= 500)
          > 2 * max by (namespace, job) (proberoute_max_quality_loss_ratio)
          and on (namespace, job) proberoute_probe_info{kind="trained"}
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The predicted loss of accuracy is over twice the promise.
          description: >-
            Traffic differs from the prompts that the promise was tested on. Train on recent ones.

      - alert: ProberouteUnfamiliarPrompts
        expr: |
          sum by (namespace, job) (increase(proberoute_unfamiliar_prompts_total[1h]))
          / sum by (namespace, job) (increase(proberoute_requests_total[1h])) > 0.25
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Over 25% of prompts are unfamiliar, and save nothing.
          description: >-
            Train the probe on recent prompts.

      - alert: ProberouteUnpricedCalls
        expr: |
          sum by (namespace, job, backend) (increase(proberoute_unpriced_attempts_total[1h])) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Calls to {{ $labels.backend }} have no price.
          description: >-
            The dollar figures leave them out. The log marks them "unpriced".
