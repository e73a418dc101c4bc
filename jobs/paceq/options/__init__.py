"""The options of a job and of one call: checking them, and what they make of each call."""
