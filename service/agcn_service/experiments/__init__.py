"""Running experiments: routing, the impression log, results and reports."""
