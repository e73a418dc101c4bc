"""Runs: batches that bring their own workers, and keep their outcomes in a journal on disk.

`paceq run` and `paceq.run` (api.py) take the same steps. They size their workers and open the journal (setup.py), and
then `RunLoop` (loop.py) runs the items that the journal has no outcome for. They differ in their workers, which are
processes or threads, and in where the rows go.
"""
