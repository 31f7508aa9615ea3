"""The name, type, help text and labels of every metric. `docs/metrics.md` documents them."""

from typing import Literal, NamedTuple

# A gauge's type is its multiprocess mode: the minimum, maximum or sum over the running workers.
MetricType = Literal["counter", "histogram", "livemin", "livemax", "livesum"]


class MetricFamily(NamedTuple):
    name: str
    metric_type: MetricType
    help: str
    labels: tuple[str, ...] = ()
    bounds: tuple[float, ...] = ()  # The upper bounds of a histogram's buckets, without +Inf.


TrafficLabels = tuple[str, str, str, str]  # The values of the labels in _TRAFFIC.
_TRAFFIC = ("scenario", "experiment", "bucket", "assignment")
_SECONDS = (5e-5, 1e-4, 2.5e-4, 5e-4, 7.5e-4, 0.001, 0.0015, 0.002, 0.003, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0)
_COUNTS = (1.0, 10.0, 25.0, 50.0, 100.0, 250.0, 500.0, 1000.0, 5000.0)
_SCORES = (0.0, 0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9, 1.0, 3.0, 10.0, 100.0, 1000.0)

# Requests
REQUESTS = MetricFamily("agcn_requests_total", "counter", "Scoring requests served.", (*_TRAFFIC, "endpoint"))
SHADOW_REQUESTS = MetricFamily(
    "agcn_shadow_requests_total", "counter", "Requests scored by a shadow bucket.", (*_TRAFFIC, "endpoint")
)
DEGRADED = MetricFamily("agcn_degraded_total", "counter", "Responses scored by a fallback.", (*_TRAFFIC, "reason"))
ERRORS = MetricFamily("agcn_refused_total", "counter", "Error responses.", ("endpoint", "status"))
STAGE_SECONDS = MetricFamily(
    "agcn_stage_seconds", "histogram", "Time in each stage of a request.", (*_TRAFFIC, "stage"), _SECONDS
)
CANDIDATES = MetricFamily("agcn_candidates", "histogram", "Candidates scored per request.", _TRAFFIC, _COUNTS)
SCORES = MetricFamily("agcn_score", "histogram", "Scores returned, except by fallbacks.", _TRAFFIC, _SCORES)
COLD_CANDIDATES = MetricFamily("agcn_cold_candidates_total", "counter", "Candidates that have no edge.", _TRAFFIC)
COLD_SOURCES = MetricFamily("agcn_cold_sources_total", "counter", "Requests whose source has no edge.", _TRAFFIC)
NEW_ITEMS = MetricFamily("agcn_new_items", "livemax", "Visible items that have no edge.")
FIRST_IMPRESSIONS = MetricFamily("agcn_new_items_shown_total", "counter", "New items recommended for the first time.")

# Drift
MODEL_TRAINED_TIMESTAMP = MetricFamily(
    "agcn_model_trained_timestamp_seconds", "livemax", "When each model in use was trained.", ("scenario", "model")
)
CATALOGUE_COVERAGE = MetricFamily(
    "agcn_catalogue_coverage_ratio", "livemax", "The share of visible items listed in the last day.", ("scenario",)
)
DRIFT_DISTANCE = MetricFamily(
    "agcn_drift_distance",
    "livemax",
    "How far a quantity's live distribution is from that at training, from 0 to 1.",
    ("scenario", "model", "quantity"),
)

# Impressions and experiments
IMPRESSIONS = MetricFamily(
    "agcn_impressions_total", "counter", "Items returned as a top_k or reported as shown.", _TRAFFIC
)
REPLACED_IMPRESSIONS = MetricFamily(
    "agcn_impressions_replaced_total", "counter", "Items of a top_k replaced by a report of shown items.", _TRAFFIC
)
CLICKS = MetricFamily("agcn_clicks_total", "counter", "Events of the goal edge type credited to a response.", _TRAFFIC)
OUTCOMES = MetricFamily("agcn_outcomes_total", "counter", "Events credited to a response.", (*_TRAFFIC, "edge"))
UNMATCHED_EVENTS = MetricFamily(
    "agcn_unmatched_events_total", "counter", "Events with a request_id that matched no shown item on arrival."
)
LATE_MATCHES = MetricFamily(
    "agcn_late_matches_total", "counter", "Unmatched events whose response or report was logged later."
)
LOST_ENTRIES = MetricFamily(
    "agcn_impression_log_lost_total", "counter", "Responses and reports dropped before they were counted."
)
LOG_FAILURES = MetricFamily(
    "agcn_impression_log_failures_total", "counter", "Failed attempts to log or count responses."
)
RESULTS_TIMESTAMP = MetricFamily(
    "agcn_results_timestamp_seconds", "livemax", "The time up to which the logs are counted in the results."
)
EXPERIMENT_USERS = MetricFamily(
    "agcn_experiment_users", "livemax", "Users in the current phase.", ("experiment", "bucket")
)
EXPERIMENT_LIFT = MetricFamily(
    "agcn_experiment_lift", "livemax", "The lift and its interval.", ("experiment", "bucket", "figure")
)
SAMPLE_RATIO_ALARM = MetricFamily(
    "agcn_experiment_sample_ratio_alarm", "livemax", "1 if user counts do not match the weights.", ("experiment",)
)

# Workers
EVENTS = MetricFamily("agcn_events_total", "counter", "Events received.", ("result",))
CACHE_READS = MetricFamily("agcn_cache_reads_total", "counter", "Lookups in the workers' record caches.", ("result",))
RELOADS = MetricFamily("agcn_reloads_total", "counter", "Changes of the configuration or of a model.", ("result",))
GPU_FAILURES = MetricFamily(
    "agcn_gpu_failures_total", "counter", "Failures of a GPU or its engine, as each worker sees them."
)
ENGINE_UP = MetricFamily(
    "agcn_engine_up", "livemin", "0 while a history network is scored on the CPU in place of an engine."
)
ENGINE_JOBS = MetricFamily("agcn_engine_jobs_total", "counter", "Lists that an engine scored.")
MODEL_INFO = MetricFamily("agcn_model_info", "livemax", "The models in use.", ("scenario", "model", "device"))
WORKERS = MetricFamily("agcn_workers", "livesum", "Running worker processes.")
LAST_RELOAD_OK = MetricFamily("agcn_last_reload_ok", "livemin", "0 if the latest reload was rejected.")

# The store
STORE_UP = MetricFamily("agcn_store_up", "livemin", "Whether every worker reaches the store and can write to it.")
STORE_WRITABLE = MetricFamily("agcn_store_writable", "livemin", "0 while the store is reachable but rejects writes.")
NEWEST_EDGE_TIMESTAMP = MetricFamily(
    "agcn_graph_newest_edge_timestamp_seconds", "livemax", "The time of the graph's newest edge."
)
EVENT_LOG_ENTRIES = MetricFamily("agcn_event_log_entries", "livemax", "Entries in the event log.")
UNEXPORTED_RATIO = MetricFamily(
    "agcn_event_log_unexported_ratio", "livemax", "At 1, unexported events are evicted from the log."
)

# Streams. Their consumers report through the store.
STREAM_LAG = MetricFamily("agcn_stream_lag_records", "livemax", "Records that are not committed yet.", ("stream",))
STREAM_TIMESTAMP = MetricFamily(
    "agcn_stream_report_timestamp_seconds", "livemax", "When a connected consumer last reported.", ("stream",)
)
STREAM_EVENTS = MetricFamily("agcn_stream_events", "livemax", "Events consumed so far.", ("stream", "result"))
STREAM_REJECTED = MetricFamily("agcn_stream_rejected_records", "livemax", "Bad records so far.", ("stream",))

FAMILIES = {family.name: family for family in globals().copy().values() if isinstance(family, MetricFamily)}
