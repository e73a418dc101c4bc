"""A program that outlives a worker just long enough to kill the commands that the worker left running.

A worker that gets SIGKILL can clean up nothing, but its end of this program's standard input closes.
Each line names a process group: `123` when it starts, `-123` when it is over.
"""

import os
import signal
import time


def main() -> None:
    groups: set[int] = set()
    while news := os.read(0, 1 << 20):  # This is more than a pipe holds, so no line is cut in two.
        for group in map(int, news.split()):
            if group > 0:
                groups.add(group)
            else:
                groups.discard(-group)
        time.sleep(0.02)  # Waking for each line would add a twentieth to the cost of a quick command.
    for group in groups:
        signal_group(group, signal.SIGKILL)


def signal_group(group: int, number: int) -> None:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):  # It is gone, or has become another user's.
        return


if __name__ == "__main__":
    main()
