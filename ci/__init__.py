"""Sets up a development environment, and runs the checks that every commit must pass."""
