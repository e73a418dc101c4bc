"""Batches: many items of one job, stored in chunks and collected in input order."""
