groups:
  - name: agcn
    rules:
      - alert: AgcnDown
        expr: up{job="agcn"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A replica does not respond to scrapes.

      - alert: AgcnStoreDown
        expr: min(agcn_store_up) == 0 unless min(agcn_store_writable) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The store is unreachable. Responses come from fallbacks, and events are refused.

      - alert: AgcnStoreReadOnly
        expr: min(agcn_store_writable) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The store refuses events, node updates and deletions. The service's log has the cause.

      - alert: AgcnDegraded
        expr: |
          sum by (scenario) (rate(agcn_degraded_total{assignment!="shadow"}[5m]))
          / sum by (scenario) (rate(agcn_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than 5% of responses come from a fallback.

      - alert: AgcnSlow
        expr: |
          histogram_quantile(0.99,
            sum by (scenario, le) (rate(agcn_stage_seconds_bucket{stage="total",assignment!="shadow"}[5m]))) > 0.025
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p99 latency is above 25 ms, half of the default budget.

      - alert: AgcnErrors
        expr: sum(rate(agcn_refused_total{status=~"5.."}[5m])) > 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Requests fail with a 5xx status.

      - alert: AgcnReloadRefused
        expr: min(agcn_last_reload_ok) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A new configuration or model was refused. The log has the cause; fix it before a restart.

      - alert: AgcnGpuFailed
        expr: sum(increase(agcn_gpu_failures_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A GPU or its engine failed, and requests were scored on the CPU.

      - alert: AgcnEngineDown
        expr: min(agcn_engine_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: An engine is not ready, so workers score on the CPU. The log has the cause.

      - alert: AgcnGraphStale
        expr: time() - max(agcn_graph_newest_edge_timestamp_seconds) > 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The graph's newest edge is more than an hour old. Check that events are being sent.

      - alert: AgcnEventsUnexported
        expr: max(agcn_event_log_unexported_ratio) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Events that no file holds will soon be trimmed from the log. Run agcn retrain or agcn events export.

      - alert: AgcnImpressionsLost
        expr: sum(increase(agcn_impression_log_lost_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Responses could not be logged, and are missing from experiments.

      - alert: AgcnResultsBehind
        expr: time() - max(agcn_results_timestamp_seconds) > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Experiment results are more than ten minutes behind the logs.

      - alert: AgcnEventsUnmatched
        expr: |
          (sum(rate(agcn_unmatched_events_total[15m])) - sum(rate(agcn_late_matches_total[15m])))
          / sum(rate(agcn_events_total{result="accepted"}[15m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: More than 10% of events name a request that did not show their item to their user.

      - alert: AgcnSampleRatio
        expr: max by (experiment) (agcn_experiment_sample_ratio_alarm) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The users are not split according to the weights, so the results cannot be trusted.

      - alert: AgcnModelOld
        expr: time() - max by (scenario) (agcn_model_trained_timestamp_seconds) > 7 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A scenario's newest model is more than a week old. Retraining has stopped, or its versions fail the gate.

      - alert: AgcnCoverageFell
        expr: |
          max by (scenario) (agcn_catalogue_coverage_ratio)
          < 0.5 * max by (scenario) (avg_over_time(agcn_catalogue_coverage_ratio[7d]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The lists cover less than half of their usual share of the catalogue.

      - alert: AgcnColdRequests
        expr: |
          sum by (scenario) (rate(agcn_cold_sources_total{assignment!="shadow"}[15m]))
          / sum by (scenario) (rate(agcn_requests_total[15m]))
          > 0.2 + sum by (scenario) (rate(agcn_cold_sources_total{assignment!="shadow"}[1d]))
          / sum by (scenario) (rate(agcn_requests_total[1d]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Far more requests than usual have a source without edges. Check the ids, and that events are being sent.

      - alert: AgcnDrift
        expr: |
          avg by (scenario, quantity) (agcn_drift_distance)
          > 0.25 + avg_over_time(avg by (scenario, quantity) (agcn_drift_distance)[7d:10m])
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Scores or inputs have moved away from those at training.

      - alert: AgcnStreamStalled
        expr: time() - max by (stream) (agcn_stream_report_timestamp_seconds) > 120
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No consumer of a stream is connected to its topic and to the store.

      - alert: AgcnStreamBehind
        expr: max by (stream) (agcn_stream_lag_records) > 100000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A stream's consumers are more than 100,000 records behind.

      - alert: AgcnStreamRejections
        expr: max by (stream) (delta(agcn_stream_rejected_records[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: Bad records were set aside. The consumer's file of rejected records has the causes.
