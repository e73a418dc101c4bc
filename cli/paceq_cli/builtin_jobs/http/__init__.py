"""The job behind `--http`: one request per item."""
