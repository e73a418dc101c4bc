"""Running one attempt at a job, from its claim to its ending."""
