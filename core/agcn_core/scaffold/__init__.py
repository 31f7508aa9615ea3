"""`agcn init`: generating a configuration from a log."""
