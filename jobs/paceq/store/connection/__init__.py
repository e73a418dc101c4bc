"""Reaching the server that holds a namespace, and calling scripts on it. connection.py says how the parts fit."""
