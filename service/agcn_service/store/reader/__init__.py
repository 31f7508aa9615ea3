"""Reads of the current generation."""
