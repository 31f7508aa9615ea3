"""The endpoints, by job. Their docstrings and route names are public: they appear in `/openapi.json`."""
