"""Turning what an inspection returns into text for a terminal."""
