# Each alert is inactive after an hour of healthy samples, and fires after an hour of faulty ones.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="agcn"}', values: 1x60 0x60}
    alert_rule_test:
      - {alertname: AgcnDown, eval_time: 60m}
      - alertname: AgcnDown
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: critical, job: agcn}
            exp_annotations:
              summary: A replica does not respond to scrapes.

  - interval: 1m
    input_series:
      - {series: 'agcn_store_up', values: 1x60 0x60}
    alert_rule_test:
      - {alertname: AgcnStoreDown, eval_time: 60m}
      - alertname: AgcnStoreDown
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The store is unreachable. Responses come from fallbacks, and events are refused.
      - {alertname: AgcnStoreReadOnly, eval_time: 120m}

  - interval: 1m
    input_series:
      - {series: 'agcn_store_up', values: 1x60 0x60}
      - {series: 'agcn_store_writable', values: 1x60 0x60}
    alert_rule_test:
      - {alertname: AgcnStoreReadOnly, eval_time: 60m}
      - {alertname: AgcnStoreDown, eval_time: 120m}
      - alertname: AgcnStoreReadOnly
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The store refuses events, node updates and deletions. The service's log has the cause.

  - interval: 1m
    input_series:
      - {series: 'agcn_requests_total{scenario="feed"}', values: 0+100x120}
      - {series: 'agcn_degraded_total{scenario="feed",assignment="random"}', values: 0+1x60 70+10x59}
      - {series: 'agcn_degraded_total{scenario="feed",assignment="shadow"}', values: 0+50x120}
    alert_rule_test:
      - {alertname: AgcnDegraded, eval_time: 60m}
      - alertname: AgcnDegraded
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: critical, scenario: feed}
            exp_annotations:
              summary: More than 5% of responses come from a fallback.

  - interval: 1m
    input_series:
      - {series: 'agcn_stage_seconds_bucket{scenario="feed",stage="total",le="0.025"}', values: 0+100x60 6050+50x59}
      - {series: 'agcn_stage_seconds_bucket{scenario="feed",stage="total",le="0.05"}', values: 0+100x120}
      - {series: 'agcn_stage_seconds_bucket{scenario="feed",stage="total",le="+Inf"}', values: 0+100x120}
    alert_rule_test:
      - {alertname: AgcnSlow, eval_time: 60m}
      - alertname: AgcnSlow
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning, scenario: feed}
            exp_annotations:
              summary: The p99 latency is above 25 ms, half of the default budget.

  - interval: 1m
    input_series:
      - {series: 'agcn_refused_total{status="503"}', values: 0x60 60+60x59}
      - {series: 'agcn_refused_total{status="422"}', values: 0+60x120}
    alert_rule_test:
      - {alertname: AgcnErrors, eval_time: 60m}
      - alertname: AgcnErrors
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Requests fail with a 5xx status.

  - interval: 1m
    input_series:
      - {series: 'agcn_last_reload_ok', values: 1x60 0x60}
    alert_rule_test:
      - {alertname: AgcnReloadRefused, eval_time: 60m}
      - alertname: AgcnReloadRefused
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A new configuration or model was refused. The log has the cause; fix it before a restart.

  - interval: 1m
    input_series:
      - {series: 'agcn_gpu_failures_total', values: 0x70 1x50}
    alert_rule_test:
      - {alertname: AgcnGpuFailed, eval_time: 60m}
      - alertname: AgcnGpuFailed
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A GPU or its engine failed, and requests were scored on the CPU.

  - interval: 1m
    input_series:
      - {series: 'agcn_engine_up', values: 0x2 1x20 0x20}
    alert_rule_test:
      - {alertname: AgcnEngineDown, eval_time: 2m}
      - alertname: AgcnEngineDown
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: An engine is not ready, so workers score on the CPU. The log has the cause.

  - interval: 1m
    input_series:
      - {series: 'agcn_graph_newest_edge_timestamp_seconds', values: 0+60x30 1800x90}
    alert_rule_test:
      - {alertname: AgcnGraphStale, eval_time: 60m}
      - alertname: AgcnGraphStale
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The graph's newest edge is more than an hour old. Check that events are being sent.

  - interval: 1m
    input_series:
      - {series: 'agcn_event_log_unexported_ratio', values: 0.5x60 0.9x60}
    alert_rule_test:
      - {alertname: AgcnEventsUnexported, eval_time: 60m}
      - alertname: AgcnEventsUnexported
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Events that no file holds will soon be trimmed from the log. Run agcn retrain or agcn events export.

  - interval: 1m
    input_series:
      - {series: 'agcn_impression_log_lost_total', values: 0x110 7x10}
    alert_rule_test:
      - {alertname: AgcnImpressionsLost, eval_time: 60m}
      - alertname: AgcnImpressionsLost
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Responses could not be logged, and are missing from experiments.

  - interval: 1m
    input_series:
      - {series: 'agcn_results_timestamp_seconds', values: 0+60x60 3600x60}
    alert_rule_test:
      - {alertname: AgcnResultsBehind, eval_time: 60m}
      - alertname: AgcnResultsBehind
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Experiment results are more than ten minutes behind the logs.

  - interval: 1m
    input_series:
      - {series: 'agcn_unmatched_events_total', values: 0+50x120}
      - {series: 'agcn_late_matches_total', values: 0+50x60 3000x60}
      - {series: 'agcn_events_total{result="accepted"}', values: 0+100x120}
    alert_rule_test:
      - {alertname: AgcnEventsUnmatched, eval_time: 60m}
      - alertname: AgcnEventsUnmatched
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: More than 10% of events name a request that did not show their item to their user.

  - interval: 1m
    input_series:
      - {series: 'agcn_experiment_sample_ratio_alarm{experiment="trial"}', values: 0x60 1x60}
    alert_rule_test:
      - {alertname: AgcnSampleRatio, eval_time: 60m}
      - alertname: AgcnSampleRatio
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning, experiment: trial}
            exp_annotations:
              summary: The users are not split according to the weights, so the results cannot be trusted.

  - interval: 1m
    input_series:
      - {series: 'agcn_model_trained_timestamp_seconds{scenario="feed",model="a"}', values: -600000x120}
    alert_rule_test:
      - {alertname: AgcnModelOld, eval_time: 60m}
      - alertname: AgcnModelOld
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning, scenario: feed}
            exp_annotations:
              summary: A scenario's newest model is more than a week old. Retraining has stopped, or its versions fail the gate.

  - interval: 1m
    input_series:
      - {series: 'agcn_catalogue_coverage_ratio{scenario="feed"}', values: 0.6x60 0.1x60}
    alert_rule_test:
      - {alertname: AgcnCoverageFell, eval_time: 60m}
      - alertname: AgcnCoverageFell
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning, scenario: feed}
            exp_annotations:
              summary: The lists cover less than half of their usual share of the catalogue.

  - interval: 1m
    input_series:
      - {series: 'agcn_requests_total{scenario="feed"}', values: 0+100x120}
      - {series: 'agcn_cold_sources_total{scenario="feed",assignment="none"}', values: 0+10x60 690+90x59}
    alert_rule_test:
      - {alertname: AgcnColdRequests, eval_time: 60m}
      - alertname: AgcnColdRequests
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning, scenario: feed}
            exp_annotations:
              summary: Far more requests than usual have a source without edges. Check the ids, and that events are being sent.

  - interval: 1m
    input_series:
      - {series: 'agcn_drift_distance{scenario="feed",model="a",quantity="best_score"}', values: 0.15x60 0.9x60}
    alert_rule_test:
      - {alertname: AgcnDrift, eval_time: 60m}
      - alertname: AgcnDrift
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning, scenario: feed, quantity: best_score}
            exp_annotations:
              summary: Scores or inputs have moved away from those at training.

  - interval: 1m
    input_series:
      - {series: 'agcn_stream_report_timestamp_seconds{stream="orders"}', values: 0+60x60 3600x60}
    alert_rule_test:
      - {alertname: AgcnStreamStalled, eval_time: 60m}
      - alertname: AgcnStreamStalled
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning, stream: orders}
            exp_annotations:
              summary: No consumer of a stream is connected to its topic and to the store.

  - interval: 1m
    input_series:
      - {series: 'agcn_stream_lag_records{stream="orders"}', values: 50x60 200000x60}
    alert_rule_test:
      - {alertname: AgcnStreamBehind, eval_time: 60m}
      - alertname: AgcnStreamBehind
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning, stream: orders}
            exp_annotations:
              summary: A stream's consumers are more than 100,000 records behind.

  - interval: 1m
    input_series:
      - {series: 'agcn_stream_rejected_records{stream="orders"}', values: 3x60 4+1x59}
    alert_rule_test:
      - {alertname: AgcnStreamRejections, eval_time: 60m}
      - alertname: AgcnStreamRejections
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning, stream: orders}
            exp_annotations:
              summary: Bad records were set aside. The consumer's file of rejected records has the causes.
