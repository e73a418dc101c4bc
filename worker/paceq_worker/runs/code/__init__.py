"""Telling whether a job's code has changed since a run's results were made."""
