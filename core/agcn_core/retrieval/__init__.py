"""Candidate retrieval, attribute filters and diversity."""
