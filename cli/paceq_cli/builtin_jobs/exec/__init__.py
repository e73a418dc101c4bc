"""The job behind `--exec`: one command per item."""
