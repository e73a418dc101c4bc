"""Writes outcomes to a file or pipe. Start at `output.py`.

It joins a format (`lines.py` or `table.py`) to a `Destination`.
"""

from paceq.batches.rows import Row
from paceq_cli.writers.output import Output, open_output, output_options

__all__ = ["Output", "Row", "open_output", "output_options"]
