"""Commands that use the ranker without HTTP."""
