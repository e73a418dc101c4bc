"""The process that runs the local server and stops it once nobody uses it.

It is run as a script, `keeper.py USERS_LOCK SERVER ARGUMENT...`, and imports next to nothing, because every cold start
waits for it.
"""

import fcntl
import os
import sys
import time

LINGER = 3.0  # The seconds that the server outlives its last user, so that the next command of a script finds it up.
SHUTDOWN_TIMEOUT = 30.0  # The seconds that the server has to stop by itself, before it is killed.


def keep(users: int, command: list[str]) -> None:
    """Run the server until it ends. `users` is the descriptor of the lock that its users share."""
    server = os.posix_spawn(command[0], command, os.environ, setsigmask=())

    # These are imported only now, so that the server starts without waiting for them.
    import signal
    import threading

    def stop_when_unused() -> None:
        wait_until_unused(users)
        os.kill(server, signal.SIGTERM)
        time.sleep(SHUTDOWN_TIMEOUT)
        os.kill(server, signal.SIGKILL)

    threading.Thread(target=stop_when_unused, daemon=True).start()
    os.waitpid(server, 0)


def wait_until_unused(users: int) -> None:
    """Return holding the lock that users share, so that a newcomer waits for the server's end and starts another."""
    while True:
        fcntl.flock(users, fcntl.LOCK_EX)
        fcntl.flock(users, fcntl.LOCK_UN)
        time.sleep(LINGER)
        try:
            return fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            continue


if __name__ == "__main__":
    users_lock = os.open(sys.argv[1], os.O_RDWR)
    if os.fork():
        os._exit(0)  # The keeper outlives whoever started it, and must not be left as that process's zombie.
    keep(users_lock, sys.argv[2:])
