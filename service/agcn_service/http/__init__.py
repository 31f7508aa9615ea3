"""The HTTP server and its routes. No other package imports FastAPI, Starlette or uvicorn."""
