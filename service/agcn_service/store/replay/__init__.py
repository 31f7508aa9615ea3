"""Applying the event log to a generation."""
