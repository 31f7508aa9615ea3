"""The server that commands share when the configuration names none."""
