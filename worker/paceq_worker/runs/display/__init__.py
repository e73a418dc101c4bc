"""What a run shows on standard error: its progress and its summary."""
