"""Fixtures and reference data that several test modules share."""
