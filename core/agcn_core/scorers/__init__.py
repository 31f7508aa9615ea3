"""The scorers of pairs: trained models, built-in heuristics and the passthrough order."""
