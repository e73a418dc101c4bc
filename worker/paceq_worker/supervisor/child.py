"""The program of a supervised process: `python -m paceq_worker.child CHANNEL MEMORY`, given two descriptors."""

import atexit
import os
import pkgutil
import signal
import socket
import sys
import threading
import traceback
from contextlib import nullcontext, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

from paceq import logs
from paceq.errors import InvalidInput, PaceqError, StoreError, StoreUnavailable
from paceq.limits import acquire
from paceq.store import Store
from paceq_worker import green
from paceq_worker.runs.code.fingerprint import digest_of_file
from paceq_worker.runs.display.terminal import erasing_prints
from paceq_worker.runs.queued import noting_sends
from paceq_worker.supervisor.channel import DEPUTY, Channel, Settings, map_shared
from paceq_worker.supervisor.supervised import SupervisedWorker
from paceq_worker.targets import ImportFailed, load_targets

_FAILURES = (ImportFailed, InvalidInput, StoreUnavailable, StoreError, PaceqError)  # the narrowest first


class Child:
    def __init__(self, channel: int, memory: int) -> None:
        os.set_inheritable(channel, False)
        self._channel = Channel(socket.socket(fileno=channel))
        self._shared = map_shared(memory)
        os.close(memory)
        self._worker: SupervisedWorker | None = None
        self._has_moved = False  # the user's code changed the surroundings, so the supervisor's are wrong
        self._errands: SimpleQueue[tuple[str, dict[str, Any]]] = SimpleQueue()

    def run(self) -> None:
        for _, boot in self._channel:
            os.environ.update(boot["environ"])  # after a head start, --url came later than this process
            self._settings = Settings(**boot["settings"])
            acquire.on_lease.append(self._tell_of_lease)
            os.register_at_fork(after_in_child=acquire.on_lease.clear)  # the supervisor would not see a fork die
            self._handle_signals()
            threading.Thread(target=self._obey, args=[boot["fork"]], name="paceq-orders", daemon=True).start()
            try:
                with erasing_prints() if self._settings.quiet else nullcontext():  # a run draws its progress here
                    self._serve(boot["lease"], boot["fork"])
            except PaceqError as error:
                kind = next(each for each in _FAILURES if isinstance(error, each))
                self._channel.send("failed", kind=kind.__name__, message=str(error))
            return

    def _serve(self, lease: str, fork: str | None) -> None:
        settings, surroundings = self._settings, _surroundings()
        logs.prepare()
        green.forbid_patching()
        if settings.factory:
            actor = pkgutil.resolve_name(settings.factory[0])(settings.factory[1])
            broker, actors = actor.broker, {actor.actor_name}
        else:
            broker, actors = load_targets(settings.targets)
        self._has_moved = _surroundings() != surroundings
        if settings.quiet:
            logs.hush_dramatiq()
        else:
            logs.configure(settings.log_level, settings.log_json)
        if fork == DEPUTY:
            self._deputise(broker.store)
        if fork:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())
            module, _, name = fork.partition(":")
            getattr(sys.modules[module], name)()
            return
        _refuse_if_edited(settings.code or {})
        broker.store.open("serve")
        self._tell_of_lease(broker.store, lease, True)
        self._worker = SupervisedWorker(broker, actors, lease, settings, self._channel, self._shared)
        with noting_sends(self._tell_of_sends) if settings.quiet else nullcontext():  # A run's summary names them.
            self._worker.serve()
        if self._worker.slots.busy:
            atexit.unregister(acquire.close_acquirers)  # those jobs keep what they acquired until this process is gone

    def _tell_of_lease(self, store: Store, lease: str, is_open: bool) -> None:
        address = None if store.is_given or self._has_moved else [store.url, store.namespace]
        self._channel.send("lease" if is_open else "lease ended", id=lease, store=address)

    def _tell_of_sends(self, name: str, file: str | None, count: int) -> None:
        self._channel.send("sent", name=name, file=file, count=count)

    def _deputise(self, store: Store) -> NoReturn:
        signal.signal(signal.SIGTERM, lambda *_: None)  # it is needed until the others have stopped
        store.open("serve")
        while True:
            word, details = self._errands.get()
            try:
                (store.renew if word == "renew" else store.release)(**details)
            except StoreError as error:
                self._channel.send("done", error=str(error))
            else:
                self._channel.send("done", error=None)

    def _handle_signals(self) -> None:
        # Handlers, because the programs that jobs start would inherit SIG_IGN.
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.signal(signal.SIGHUP, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: self._stop(self._settings.shutdown_timeout))
        # A job's multiprocessing pool ends its processes with SIGTERM.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

    def _stop(self, timeout: float) -> None:
        if self._worker:
            self._worker.stop_within(timeout)
        else:
            self._channel.send("leaving")
            os._exit(0)

    def _obey(self, fork: str | None) -> None:
        for word, details in self._channel:
            if fork == DEPUTY:
                self._errands.put((word, details))
            elif fork:
                os.kill(os.getpid(), signal.SIGTERM)
            elif word == "retire" and self._worker:
                self._worker.retire()
            else:
                self._stop(details.get("timeout", 0))
        os.killpg(os.getpid(), signal.SIGKILL)  # the supervisor has died


def _refuse_if_edited(code: dict[str, str]) -> None:
    """A process that joins a run late must have loaded the code that gave the run's other results."""
    for path, digest in code.items():
        if not os.path.isfile(path) or digest_of_file(Path(path)) != digest:
            raise InvalidInput(
                f"{Path(path).name} was edited during the run, so a new worker process would mix the results of two "
                "versions; undo the edit and use --resume, or use --keep-results or --restart"
            )


def _surroundings() -> tuple[str | None, ...]:
    """What decides, beside its URL, how a store is reached."""
    return os.getcwd(), os.environ.get("PACEQ_DIR"), os.environ.get("PACEQ_ALLOW_EVICTION")


def main() -> NoReturn:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    descriptors, sys.argv[1:] = sys.argv[1:], []
    status = 0
    try:
        Child(*map(int, descriptors)).run()
    except SystemExit:
        pass
    except BaseException:
        traceback.print_exc()
        status = 1
    # A normal exit would wait for the threads that jobs started, and let abandoned jobs run on meanwhile.
    atexit._run_exitfuncs()
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
