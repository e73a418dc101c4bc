"""Defaults that a worker and its supervisor share. This module imports nothing, so that both can use it cheaply."""

SLOTS = 16  # How many jobs a worker runs at once.
SHUTDOWN_TIMEOUT = 25.0  # Seconds for running jobs to finish at a stop. Kubernetes kills a pod after 30.
