# promtool test rules deploy/prometheus/alerts_test.yml
# In each case one job is just past the limit and one just within it. Only the first may fire, and not early.
rule_files: [alerts.yml]
tests:
  - name: no gateway is scraped at all
    interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 1x9}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: [{labels: '{alertname="ProberouteDown"}', value: 1}]

  - name: one of two replicas is enough
    interval: 1m
    input_series:
      - {series: 'up{job="proberoute-ill", instance="a"}', values: 0x9}
      - {series: 'up{job="proberoute-well", instance="a"}', values: 0x9}
      - {series: 'up{job="proberoute-ill", instance="b"}', values: 0x9}
      - {series: 'up{job="proberoute-well", instance="b"}', values: 1x9}
    alert_rule_test: [{alertname: ProberouteDown, eval_time: 1m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteDown", alertstate="firing"})
        eval_time: 4m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: backends fail
    interval: 1m
    input_series:
      - {series: 'proberoute_requests_total{job="proberoute-ill", reason="routed", status="200"}', values: 0+94x100}
      - {series: 'proberoute_requests_total{job="proberoute-well", reason="routed", status="200"}', values: 0+96x100}
      - {series: 'proberoute_requests_total{job="proberoute-ill", reason="fallback", status="502"}', values: 0+6x100}
      - {series: 'proberoute_requests_total{job="proberoute-well", reason="fallback", status="502"}', values: 0+4x100}
      - {series: 'proberoute_refusals_total{job="proberoute-ill", code="overloaded"}', values: 0+0x100}
      - {series: 'proberoute_refusals_total{job="proberoute-well", code="overloaded"}', values: 0+0x100}
    alert_rule_test: [{alertname: ProberouteRequestsFailing, eval_time: 4m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteRequestsFailing", alertstate="firing"})
        eval_time: 12m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: the gateway is full; a wrong key is not its failure
    interval: 1m
    input_series:
      - {series: 'proberoute_requests_total{job="proberoute-ill", reason="routed", status="200"}', values: 0+94x100}
      - {series: 'proberoute_requests_total{job="proberoute-well", reason="routed", status="200"}', values: 0+96x100}
      - {series: 'proberoute_requests_total{job="proberoute-ill", reason="fallback", status="502"}', values: 0+0x100}
      - {series: 'proberoute_requests_total{job="proberoute-well", reason="fallback", status="502"}', values: 0+0x100}
      - {series: 'proberoute_refusals_total{job="proberoute-ill", code="overloaded"}', values: 0+6x100}
      - {series: 'proberoute_refusals_total{job="proberoute-well", code="overloaded"}', values: 0+4x100}
      - {series: 'proberoute_refusals_total{job="proberoute-ill", code="invalid_api_key"}', values: 0+0x100}
      - {series: 'proberoute_refusals_total{job="proberoute-well", code="invalid_api_key"}', values: 0+50x100}
    alert_rule_test: [{alertname: ProberouteRequestsFailing, eval_time: 4m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteRequestsFailing", alertstate="firing"})
        eval_time: 12m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: a backend stays down
    interval: 1m
    input_series:
      - {series: 'proberoute_backend_up{job="proberoute-ill", backend="cheap"}', values: 0x9}
      - {series: 'proberoute_backend_up{job="proberoute-well", backend="cheap"}', values: 0x2 1x6}
    alert_rule_test: [{alertname: ProberouteBackendDown, eval_time: 4m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteBackendDown", alertstate="firing"})
        eval_time: 8m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: many fallbacks
    interval: 1m
    input_series:
      - {series: 'proberoute_requests_total{job="proberoute-ill", reason="routed", status="200"}', values: 0+89x100}
      - {series: 'proberoute_requests_total{job="proberoute-well", reason="routed", status="200"}', values: 0+91x100}
      - {series: 'proberoute_requests_total{job="proberoute-ill", reason="fallback", status="200"}', values: 0+11x100}
      - {series: 'proberoute_requests_total{job="proberoute-well", reason="fallback", status="200"}', values: 0+9x100}
    alert_rule_test: [{alertname: ProberouteFallingBack, eval_time: 10m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteFallingBack", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: a busy encoder
    interval: 1m
    input_series:
      - {series: 'proberoute_requests_total{job="proberoute-ill", reason="routed", status="200"}', values: 0+94x100}
      - {series: 'proberoute_requests_total{job="proberoute-well", reason="routed", status="200"}', values: 0+96x100}
      - {series: 'proberoute_requests_total{job="proberoute-ill", reason="overload", status="200"}', values: 0+6x100}
      - {series: 'proberoute_requests_total{job="proberoute-well", reason="overload", status="200"}', values: 0+4x100}
    alert_rule_test: [{alertname: ProberouteEncoderNotScoring, eval_time: 8m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteEncoderNotScoring", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: slow decisions
    interval: 1m
    input_series:
      - {series: 'proberoute_decision_seconds_bucket{job="proberoute-ill", le="1.0"}', values: 0+980x100}
      - {series: 'proberoute_decision_seconds_bucket{job="proberoute-well", le="1.0"}', values: 0+995x100}
      - {series: 'proberoute_decision_seconds_bucket{job="proberoute-ill", le="2.5"}', values: 0+1000x100}
      - {series: 'proberoute_decision_seconds_bucket{job="proberoute-well", le="2.5"}', values: 0+1000x100}
      - {series: 'proberoute_decision_seconds_bucket{job="proberoute-ill", le="+Inf"}', values: 0+1000x100}
      - {series: 'proberoute_decision_seconds_bucket{job="proberoute-well", le="+Inf"}', values: 0+1000x100}
    alert_rule_test: [{alertname: ProberouteSlowDecisions, eval_time: 10m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteSlowDecisions", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: follow-ups keep missing their record
    interval: 1m
    input_series:
      - {series: 'proberoute_refusals_total{job="proberoute-ill", code="response_not_found"}', values: 0+1x30}
      - {series: 'proberoute_refusals_total{job="proberoute-well", code="response_not_found"}', values: 0 1x30}
    alert_rule_test: [{alertname: ProberouteConversationsRefused, eval_time: 10m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteConversationsRefused", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: a bad file stays on disk
    interval: 1m
    input_series:
      - {series: 'proberoute_last_reload_successful{job="proberoute-ill"}', values: 0x9}
      - {series: 'proberoute_last_reload_successful{job="proberoute-well"}', values: 0x2 1x6}
    alert_rule_test: [{alertname: ProberouteReloadRefused, eval_time: 4m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteReloadRefused", alertstate="firing"})
        eval_time: 8m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: spend above the reference
    interval: 1m
    input_series:
      - {series: 'proberoute_cost_usd_total{job="proberoute-ill", basis="reported"}', values: 0+106x100}
      - {series: 'proberoute_cost_usd_total{job="proberoute-well", basis="reported"}', values: 0+104x100}
      - {series: 'proberoute_cost_usd_total{job="proberoute-well", basis="spot_check"}', values: 0+10x100}
      - {series: 'proberoute_reference_cost_usd_total{job="proberoute-ill"}', values: 0+100x100}
      - {series: 'proberoute_reference_cost_usd_total{job="proberoute-well"}', values: 0+100x100}
    alert_rule_test: [{alertname: ProberouteLosingMoney, eval_time: 50m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteLosingMoney", alertstate="firing"})
        eval_time: 70m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: three points lost where one was promised
    interval: 1m
    input_series:
      - {series: 'proberoute_scored_answers_total{job="proberoute-ill"}', values: 0+100x100}
      - {series: 'proberoute_scored_answers_total{job="proberoute-well"}', values: 0+100x100}
      - {series: 'proberoute_predicted_right_answers_total{job="proberoute-ill", of="reference"}', values: 0+80x100}
      - {series: 'proberoute_predicted_right_answers_total{job="proberoute-well", of="reference"}', values: 0+80x100}
      - {series: 'proberoute_predicted_right_answers_total{job="proberoute-ill", of="chosen"}', values: 0+77x100}
      - {series: 'proberoute_predicted_right_answers_total{job="proberoute-well", of="chosen"}', values: 0+79x100}
      - {series: 'proberoute_max_quality_loss_ratio{job="proberoute-ill"}', values: 0.01x100}
      - {series: 'proberoute_max_quality_loss_ratio{job="proberoute-well"}', values: 0.01x100}
      - {series: 'proberoute_probe_info{job="proberoute-ill", kind="trained"}', values: 1x100}
      - {series: 'proberoute_probe_info{job="proberoute-well", kind="trained"}', values: 1x100}
    alert_rule_test: [{alertname: ProberoutePromiseAtRisk, eval_time: 50m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberoutePromiseAtRisk", alertstate="firing"})
        eval_time: 100m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: the starter probe promises nothing
    interval: 1m
    input_series:
      - {series: 'proberoute_scored_answers_total{job="proberoute-ill"}', values: 0+100x100}
      - {series: 'proberoute_scored_answers_total{job="proberoute-well"}', values: 0+100x100}
      - {series: 'proberoute_predicted_right_answers_total{job="proberoute-ill", of="reference"}', values: 0+80x100}
      - {series: 'proberoute_predicted_right_answers_total{job="proberoute-well", of="reference"}', values: 0+80x100}
      - {series: 'proberoute_predicted_right_answers_total{job="proberoute-ill", of="chosen"}', values: 0+77x100}
      - {series: 'proberoute_predicted_right_answers_total{job="proberoute-well", of="chosen"}', values: 0+77x100}
      - {series: 'proberoute_max_quality_loss_ratio{job="proberoute-ill"}', values: 0.01x100}
      - {series: 'proberoute_max_quality_loss_ratio{job="proberoute-well"}', values: 0.01x100}
      - {series: 'proberoute_probe_info{job="proberoute-ill", kind="trained"}', values: 1x100}
      - {series: 'proberoute_probe_info{job="proberoute-well", kind="starter"}', values: 1x100}
    alert_rule_test: [{alertname: ProberoutePromiseAtRisk, eval_time: 50m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberoutePromiseAtRisk", alertstate="firing"})
        eval_time: 100m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: prompts have changed
    interval: 1m
    input_series:
      - {series: 'proberoute_requests_total{job="proberoute-ill", reason="routed", status="200"}', values: 0+100x100}
      - {series: 'proberoute_requests_total{job="proberoute-well", reason="routed", status="200"}', values: 0+100x100}
      - {series: 'proberoute_unfamiliar_prompts_total{job="proberoute-ill"}', values: 0+26x100}
      - {series: 'proberoute_unfamiliar_prompts_total{job="proberoute-well"}', values: 0+24x100}
    alert_rule_test: [{alertname: ProberouteUnfamiliarPrompts, eval_time: 50m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteUnfamiliarPrompts", alertstate="firing"})
        eval_time: 70m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: calls with no price
    interval: 1m
    input_series:
      - {series: 'proberoute_unpriced_attempts_total{job="proberoute-ill", backend="cheap"}', values: 0+1x100}
      - {series: 'proberoute_unpriced_attempts_total{job="proberoute-well", backend="cheap"}', values: 0+0x100}
    alert_rule_test: [{alertname: ProberouteUnpricedCalls, eval_time: 10m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteUnpricedCalls", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: the promise breaks, with no wait
    interval: 1m
    input_series:
      - {series: 'proberoute_promise_broken{job="proberoute-ill"}', values: 0 0 0 1}
      - {series: 'proberoute_promise_broken{job="proberoute-well"}', values: 0 0 0 0}
    alert_rule_test: [{alertname: ProberoutePromiseBroken, eval_time: 2m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberoutePromiseBroken", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: a retreat lasts
    interval: 1m
    input_series:
      - {series: 'proberoute_retreating{job="proberoute-ill"}', values: 1x70}
      - {series: 'proberoute_retreating{job="proberoute-well"}', values: 1x50 0x19}
    alert_rule_test: [{alertname: ProberouteRetreating, eval_time: 50m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteRetreating", alertstate="firing"})
        eval_time: 65m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: most spot checks fail; a few prove nothing
    interval: 1m
    input_series:
      - {series: 'proberoute_spot_checks_total{job="proberoute-ill", result="judged"}', values: 0+49x40}
      - {series: 'proberoute_spot_checks_total{job="proberoute-well", result="judged"}', values: 0+51x40}
      - {series: 'proberoute_spot_checks_total{job="proberoute-ill", result="failed"}', values: 0+51x40}
      - {series: 'proberoute_spot_checks_total{job="proberoute-well", result="failed"}', values: 0+49x40}
      - {series: 'proberoute_spot_checks_total{job="proberoute-few", result="judged"}', values: 0x40}
      - {series: 'proberoute_spot_checks_total{job="proberoute-few", result="failed"}', values: 0 5x39}
    alert_rule_test: [{alertname: ProberouteSpotChecksBlind, eval_time: 10m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteSpotChecksBlind", alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: a fit stays overdue
    interval: 1m
    input_series:
      - {series: 'proberoute_learning_fit_overdue{job="proberoute-ill"}', values: 1x70}
      - {series: 'proberoute_learning_fit_overdue{job="proberoute-well"}', values: 1x30 0 1x39}
    alert_rule_test: [{alertname: ProberouteLearningStuck, eval_time: 50m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteLearningStuck", alertstate="firing"})
        eval_time: 65m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: the judge contradicts itself
    interval: 1m
    input_series:
      - {series: 'proberoute_judge_reliability_ratio{job="proberoute-ill"}', values: 0.49x70}
      - {series: 'proberoute_judge_reliability_ratio{job="proberoute-well"}', values: 0.51x70}
    alert_rule_test: [{alertname: ProberouteNoisyJudge, eval_time: 50m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteNoisyJudge", alertstate="firing"})
        eval_time: 65m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: unfamiliar prompts rise and stay
    interval: 1m
    input_series:
      - {series: 'proberoute_unfamiliar_rise{job="proberoute-ill"}', values: 1x20}
      - {series: 'proberoute_unfamiliar_rise{job="proberoute-well"}', values: 1x5 0x14}
    alert_rule_test: [{alertname: ProberouteUnfamiliarRise, eval_time: 8m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteUnfamiliarRise", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: scores fall short; those with no prediction do not count
    interval: 1m
    input_series:
      - {series: 'proberoute_feedback_total{job="proberoute-ill", backend="cheap", bin="0.9"}', values: 0+100x80}
      - {series: 'proberoute_feedback_total{job="proberoute-well", backend="cheap", bin="0.9"}', values: 0+100x80}
      - {series: 'proberoute_feedback_p_success_total{job="proberoute-ill", backend="cheap", bin="0.9"}', values: 0+85x80}
      - {series: 'proberoute_feedback_p_success_total{job="proberoute-well", backend="cheap", bin="0.9"}', values: 0+85x80}
      - {series: 'proberoute_feedback_score_total{job="proberoute-ill", backend="cheap", bin="0.9"}', values: 0+74x80}
      - {series: 'proberoute_feedback_score_total{job="proberoute-well", backend="cheap", bin="0.9"}', values: 0+76x80}
      - {series: 'proberoute_probe_info{job="proberoute-ill", kind="trained"}', values: 1x80}
      - {series: 'proberoute_probe_info{job="proberoute-well", kind="trained"}', values: 1x80}
      - {series: 'proberoute_feedback_total{job="proberoute-ill", backend="cheap", bin="none"}', values: 0+100x80}
      - {series: 'proberoute_feedback_score_total{job="proberoute-ill", backend="cheap", bin="none"}', values: 0+100x80}
    alert_rule_test: [{alertname: ProberouteScoresBelowPrediction, eval_time: 50m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteScoresBelowPrediction", alertstate="firing"})
        eval_time: 75m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: the store stays down
    interval: 1m
    input_series:
      - {series: 'proberoute_store_up{job="proberoute-ill"}', values: 0x10}
      - {series: 'proberoute_store_up{job="proberoute-well"}', values: 0 0 0 1x7}
    alert_rule_test: [{alertname: ProberouteStoreDown, eval_time: 3m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteStoreDown", alertstate="firing"})
        eval_time: 8m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: rows were dropped lately
    interval: 1m
    input_series:
      - {series: 'proberoute_store_dropped_rows_total{job="proberoute-ill", table="requests"}', values: 0x25 3x5}
      - {series: 'proberoute_store_dropped_rows_total{job="proberoute-well", table="requests"}', values: 0 3x30}
    alert_rule_test: [{alertname: ProberouteStoreDroppingRows, eval_time: 20m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteStoreDroppingRows", alertstate="firing"})
        eval_time: 28m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: a cap is near; replicas do not add up
    interval: 1m
    input_series:
      - {series: 'proberoute_cap_usd{job="proberoute-ill", scope="total", period="day"}', values: 100x10}
      - {series: 'proberoute_cap_usd{job="proberoute-well", scope="total", period="day"}', values: 100x10}
      - {series: 'proberoute_cap_spent_usd{job="proberoute-ill", scope="total", period="day"}', values: 81x10}
      - {series: 'proberoute_cap_spent_usd{job="proberoute-well", scope="total", period="day"}', values: 79x10}
      - {series: 'proberoute_cap_spent_usd{job="proberoute-well", scope="total", period="day", instance="b"}', values: 79x10}
      - {series: 'proberoute_cap_usd{job="proberoute-full", scope="total", period="day"}', values: 100x10}
      - {series: 'proberoute_cap_spent_usd{job="proberoute-full", scope="total", period="day"}', values: 100x10}
    alert_rule_test: [{alertname: ProberouteSpendCapNear, eval_time: 3m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteSpendCapNear", alertstate="firing"})
        eval_time: 8m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: a cap is reached; a cap of zero is meant
    interval: 1m
    input_series:
      - {series: 'proberoute_cap_usd{job="proberoute-ill", scope="total", period="day"}', values: 100x5}
      - {series: 'proberoute_cap_usd{job="proberoute-well", scope="total", period="day"}', values: 100x5}
      - {series: 'proberoute_cap_spent_usd{job="proberoute-ill", scope="total", period="day"}', values: 90 90 100x3}
      - {series: 'proberoute_cap_spent_usd{job="proberoute-well", scope="total", period="day"}', values: 99x5}
      - {series: 'proberoute_cap_usd{job="proberoute-shut", scope="total", period="day"}', values: 0x5}
      - {series: 'proberoute_cap_spent_usd{job="proberoute-shut", scope="total", period="day"}', values: 0x5}
    alert_rule_test: [{alertname: ProberouteSpendCapReached, eval_time: 1m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteSpendCapReached", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: most drafts are rejected
    interval: 1m
    input_series:
      - {series: 'proberoute_checks_total{job="proberoute-ill", backend="cheap", result="rejected"}', values: 0+51x50}
      - {series: 'proberoute_checks_total{job="proberoute-well", backend="cheap", result="rejected"}', values: 0+49x50}
      - {series: 'proberoute_checks_total{job="proberoute-ill", backend="cheap", result="accepted"}', values: 0+49x50}
      - {series: 'proberoute_checks_total{job="proberoute-well", backend="cheap", result="accepted"}', values: 0+51x50}
    alert_rule_test: [{alertname: ProberouteDraftsRejected, eval_time: 20m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteDraftsRejected", alertstate="firing"})
        eval_time: 40m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: drafts go unchecked
    interval: 1m
    input_series:
      - {series: 'proberoute_checks_total{job="proberoute-ill", backend="cheap", result="unchecked"}', values: 0+6x50}
      - {series: 'proberoute_checks_total{job="proberoute-well", backend="cheap", result="unchecked"}', values: 0+4x50}
      - {series: 'proberoute_checks_total{job="proberoute-ill", backend="cheap", result="accepted"}', values: 0+94x50}
      - {series: 'proberoute_checks_total{job="proberoute-well", backend="cheap", result="accepted"}', values: 0+96x50}
    alert_rule_test: [{alertname: ProberouteDraftsUnchecked, eval_time: 20m, exp_alerts: []}]
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="ProberouteDraftsUnchecked", alertstate="firing"})
        eval_time: 40m
        exp_samples: [{labels: '{job="proberoute-ill"}', value: 1}]

  - name: a small route cannot hide in a large one
    interval: 1m
    input_series:
      - {series: 'proberoute_requests_total{route="ill", status="200"}', values: 0+7x100}
      - {series: 'proberoute_requests_total{route="ill", status="502"}', values: 0+3x100}
      - {series: 'proberoute_requests_total{route="well", status="200"}', values: 0+1000x100}
      - {series: 'proberoute_requests_total{route="well", status="502"}', values: 0+0x100}
      - {series: 'proberoute_scored_answers_total{route="ill"}', values: 0+10x100}
      - {series: 'proberoute_scored_answers_total{route="well"}', values: 0+1000x100}
      - {series: 'proberoute_predicted_right_answers_total{route="ill", of="reference"}', values: 0+8x100}
      - {series: 'proberoute_predicted_right_answers_total{route="ill", of="chosen"}', values: 0+7.7x100}
      - {series: 'proberoute_predicted_right_answers_total{route="well", of="reference"}', values: 0+800x100}
      - {series: 'proberoute_predicted_right_answers_total{route="well", of="chosen"}', values: 0+770x100}
      - {series: 'proberoute_max_quality_loss_ratio{route="ill"}', values: 0.01x100}
      - {series: 'proberoute_max_quality_loss_ratio{route="well"}', values: 0.05x100}
      - {series: 'proberoute_probe_info{route="ill", kind="trained"}', values: 1x100}
      - {series: 'proberoute_probe_info{route="well", kind="trained"}', values: 1x100}
    promql_expr_test:
      - expr: count by (route) (ALERTS{alertname="ProberouteRouteFailing", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{route="ill"}', value: 1}]
      - expr: count by (route) (ALERTS{alertname="ProberoutePromiseAtRisk"})
        eval_time: 100m
        exp_samples: [{labels: '{route="ill"}', value: 1}]
