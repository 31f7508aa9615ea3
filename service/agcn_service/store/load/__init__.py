"""`agcn load`: building a generation from the files and the event log."""
