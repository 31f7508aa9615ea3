"""The event log and the impression log, which outlive generations."""
