"""Where the worker still imports `call_of` from."""

from paceq.batches.definition import call_of as call_of
