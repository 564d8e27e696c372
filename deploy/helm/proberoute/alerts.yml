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

      - alert: ProberouteRouteFailing
        expr: |
          sum by (namespace, job, route) (increase(proberoute_requests_total{status=~"5..|429"}[15m]))
          / (sum by (namespace, job, route) (increase(proberoute_requests_total[15m])) >= 20) > 0.25
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 25% of requests fail, on route {{ $labels.route }}.
          description: >-
            Choose the route on the Operations dashboard, and see "Failed calls".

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
          sum by (namespace, job, route) (rate(proberoute_requests_total{reason="fallback"}[5m]))
          / sum by (namespace, job, route) (rate(proberoute_requests_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 10% of requests fall back to a dearer backend, on route {{ $labels.route }}.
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
          sum by (namespace, job) (rate(proberoute_refusals_total{code=~"store_unavailable|response_not_found"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Follow-ups or feedback are refused for want of a record.
          description: >-
            All replicas must share one PostgreSQL store, and reach it.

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
          sum by (namespace, job, route) (increase(proberoute_cost_usd_total{basis=~"reported|estimated"}[1h]))
          > 1.05 * sum by (namespace, job, route) (increase(proberoute_reference_cost_usd_total[1h]))
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Routing costs more than the reference alone would, on route {{ $labels.route }}.
          description: >-
            Look for fallbacks, rejected drafts, and wrong prices in the config. Spot checks are not counted.

      - alert: ProberoutePromiseAtRisk
        expr: |
          (
            sum by (namespace, job, route) (increase(proberoute_predicted_right_answers_total{of="reference"}[6h]))
            - sum by (namespace, job, route) (increase(proberoute_predicted_right_answers_total{of="chosen"}[6h]))
          ) / (sum by (namespace, job, route) (increase(proberoute_scored_answers_total[6h])) >= 500)
          > 2 * max by (namespace, job, route) (proberoute_max_quality_loss_ratio)
          and on (namespace, job, route) proberoute_probe_info{kind="trained"}
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The predicted loss of accuracy is over twice the promise, on route {{ $labels.route }}.
          description: >-
            Traffic differs from the prompts that the promise was tested on. Train on recent ones.

      - alert: ProberouteUnfamiliarPrompts
        expr: |
          sum by (namespace, job, route) (increase(proberoute_unfamiliar_prompts_total[1h]))
          / sum by (namespace, job, route) (increase(proberoute_requests_total[1h])) > 0.25
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Over 25% of prompts are unfamiliar, and save nothing, on route {{ $labels.route }}.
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

      - alert: ProberoutePromiseBroken
        expr: |
          max by (namespace, job, route) (proberoute_promise_broken) == 1
        labels: {severity: critical}
        annotations:
          summary: Spot checks show a loss of accuracy over the promise, on route {{ $labels.route }}.
          description: >-
            A backend or the traffic has changed. A route with `learn` relearns by itself; otherwise train again.

      - alert: ProberouteRetreating
        expr: |
          max by (namespace, job, route) (proberoute_retreating) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: For an hour the reference has answered everything, and nothing is saved, on route {{ $labels.route }}.
          description: >-
            It ends when spot checks clear the promise, or when you promote a new probe.

      - alert: ProberouteSpotChecksBlind
        expr: |
          sum by (namespace, job, route) (increase(proberoute_spot_checks_total{result=~"judged|agreed"}[6h]))
          / (sum by (namespace, job, route) (increase(proberoute_spot_checks_total[6h])) >= 20) < 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Under half of the spot checks are judged, so a broken promise could go unseen, on route {{ $labels.route }}.
          description: >-
            "Spot checks by result" on the Accuracy dashboard says why.

      - alert: ProberouteLearningStuck
        expr: |
          min by (namespace, job, route) (proberoute_learning_fit_overdue) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Labels have waited an hour for a fit, on route {{ $labels.route }}.
          description: >-
            The log's "fit_failed" lines say why.

      - alert: ProberouteNoisyJudge
        expr: |
          max by (namespace, job, route) (proberoute_judge_reliability_ratio) < 0.5
        for: 1h
        labels: {severity: info}
        annotations:
          summary: The judge sees under half of a true difference, on route {{ $labels.route }}.
          description: >-
            The measured loss is corrected for it, but its interval is wide. Choose a stronger judge.

      - alert: ProberouteUnfamiliarRise
        expr: |
          max by (namespace, job, route) (proberoute_unfamiliar_rise) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Unfamiliar prompts are 10 points over their share in training, on route {{ $labels.route }}.
          description: >-
            The traffic has changed. A route with `learn` relearns by itself; otherwise train again.

      - alert: ProberouteScoresBelowPrediction
        expr: |
          (
            sum by (namespace, job, route, backend) (increase(proberoute_feedback_p_success_total{bin=~"[01].*"}[6h]))
            - sum by (namespace, job, route, backend) (increase(proberoute_feedback_score_total{bin=~"[01].*"}[6h]))
          ) / (sum by (namespace, job, route, backend) (increase(proberoute_feedback_total{bin=~"[01].*"}[6h])) >= 200) > 0.1
          and on (namespace, job, route) proberoute_probe_info{kind="trained"}
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Feedback on {{ $labels.backend }} is over 10 points under its prediction, on route {{ $labels.route }}.
          description: >-
            The backend may have got worse, or people mostly score bad answers. Spot checks tell which.

      - alert: ProberouteStoreDown
        expr: |
          min by (namespace, job) (proberoute_store_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The store cannot be written.
          description: >-
            Requests go on, but feedback is refused and replicas do not share spend. See "store_unavailable" in the log.

      - alert: ProberouteStoreDroppingRows
        expr: |
          sum by (namespace, job) (increase(proberoute_store_dropped_rows_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Records are being lost.
          description: >-
            The store is down or too slow, and the backlog is full. Reports and exports will lack these rows.

      - alert: ProberouteSpendCapNear
        expr: |
          max by (namespace, job, scope, period) (proberoute_cap_spent_usd)
          / (max by (namespace, job, scope, period) (proberoute_cap_usd) > 0) > 0.8 < 1
        for: 5m
        labels: {severity: info}
        annotations:
          summary: Over 80% of the {{ $labels.period }} cap of {{ $labels.scope }} is spent.
          description: >-
            At the cap, requests get a 429.

      - alert: ProberouteSpendCapReached
        expr: |
          max by (namespace, job, scope, period) (proberoute_cap_spent_usd)
          >= (max by (namespace, job, scope, period) (proberoute_cap_usd) > 0)
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.period }} cap of {{ $labels.scope }} is spent, and its requests get a 429.
          description: >-
            Raise the cap and reload, or wait for the next UTC day or month.

      - alert: ProberouteDraftsRejected
        expr: |
          sum by (namespace, job, route, backend) (increase(proberoute_checks_total{result="rejected"}[1h]))
          / (sum by (namespace, job, route, backend) (increase(proberoute_checks_total[1h])) >= 100) > 0.5
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Over half of the drafts of {{ $labels.backend }} are rejected, and paid for twice, on route {{ $labels.route }}.
          description: >-
            The backend or the traffic may have changed. Compare the spend on them with the saving.

      - alert: ProberouteDraftsUnchecked
        expr: |
          sum by (namespace, job, route, backend) (increase(proberoute_checks_total{result="unchecked"}[1h]))
          / (sum by (namespace, job, route, backend) (increase(proberoute_checks_total[1h])) >= 100) > 0.05
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the drafts of {{ $labels.backend }} cannot be checked, on route {{ $labels.route }}.
          description: >-
            Look at the encoder queue on the Operations dashboard, and at the log.
