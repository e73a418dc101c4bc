"""Real servers on loopback, and a proxy that misbehaves on request. Each is a context manager."""

import functools
import os
import queue
import socket
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from paceq.store.local.binary import find_server

HOST = "127.0.0.1"


_find_server = functools.cache(find_server)


def server_binary():
    return os.environ.get("PACEQ_TEST_SERVER") or _find_server()[0]


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout=60):
    """Poll until `condition()` is true, and return it. An error from Redis counts as not yet."""
    deadline = time.monotonic() + timeout
    while True:
        with suppress(redis.RedisError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.01)


class Running:
    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class Server(Running):
    """One server, not yet started. `options` are its command-line words: `"--maxmemory", "2mb"`.

    A persistent server keeps what it acknowledged through `kill()`. Its address never changes once it has started.
    """

    def __init__(self, directory, *options, persistent=False, tcp=True):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.options = [str(option) for option in options]
        self.persistent = persistent
        self.port = free_port() if tcp else 0
        self.process = None

    @property
    def url(self):
        return f"redis://{HOST}:{self.port}/0" if self.port else f"unix://{self.directory / 'socket'}"

    def client(self, **options):
        return redis.Redis.from_url(self.url, retry=Retry(NoBackoff(), 0), protocol=2, **options)

    def call(self, *command):
        with self.client() as client:
            return client.execute_command(*command)

    def arguments(self):
        listen = ["--bind", HOST] if self.port else ["--unixsocket", "socket"]
        keep = ["--appendonly", "yes" if self.persistent else "no", "--save", ""]
        return ["--port", str(self.port), *listen, *keep, "--repl-diskless-sync-delay", "0", *self.options]

    def start(self):
        if self.process and self.process.poll() is None:
            return self
        first = self.process is None
        log = self.directory / "server.log"
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [server_binary(), *self.arguments()],
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        # The log, not a PING: the port may have gone to another test's server since it was picked.
        ready = ("Ready to accept", "ready to accept", "+monitor")
        wait_until(lambda: self.process.poll() is not None or any(words in log.read_text() for words in ready))
        if self.process.poll() is None:
            wait_until(self._answers)
            return self
        assert first and "already in use" in log.read_text(), log.read_text()
        self.process, self.port = None, free_port()
        return self.start()

    def _answers(self):
        try:
            return self.call("PING")
        except (redis.AuthenticationError, redis.ResponseError):
            return True

    def stop(self):
        if self.process:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(10 if self.persistent else 0)
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.stop()
        return self.start()

    def add_user(self, name="app", password="secret", rules=("~*", "+@all", "-@dangerous", "+info")):
        """Create an ACL user, and return the URL that logs in as it."""
        self.call("ACL", "SETUSER", name, "reset", "on", f">{password}", *rules)
        return self.url.replace("://", f"://{name}:{password}@")


class TlsServer(Server):
    """A server that speaks only TLS. Its `url` trusts the `authority` that signed its certificate."""

    def __init__(self, directory, *options, persistent=False):
        import trustme

        super().__init__(directory, *options, persistent=persistent)
        self.authority = self.directory / "authority.pem"
        signer = trustme.CA()
        signer.cert_pem.write_to_path(self.authority)
        signer.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(self.directory / "server.pem")

    @property
    def url(self):
        return f"rediss://{HOST}:{self.port}/0?ssl_ca_certs={self.authority}"

    def arguments(self):
        tls = f"--port 0 --tls-port {self.port} --tls-cert-file server.pem --tls-key-file server.pem"
        return [*super().arguments(), *tls.split(), "--tls-auth-clients", "no"]


class Sentinel(Server):
    """Watches `master` by the name `main`. It is slow to suspect it, so that a loaded machine causes no failover."""

    def __init__(self, directory, master, *options):
        super().__init__(directory, *options)
        (self.directory / "sentinel.conf").write_text(
            f"sentinel monitor main {HOST} {master.port} 1\nsentinel down-after-milliseconds main 60000\n"
        )

    def arguments(self):
        return ["sentinel.conf", "--sentinel", "--port", str(self.port), "--bind", HOST, *self.options]


class SentinelSet(Running):
    """A `master`, a `replica` and a `sentinel`. `options` go to the first two.

    The replica reads from the master through the proxy `wire`, which can hold it back.
    """

    name = "main"

    def __init__(self, directory, *options):
        self.master = Server(Path(directory, "a"), *options)
        self.replica = Server(Path(directory, "b"), *options)
        self._directory = directory
        self._options = self.master.options

    @property
    def url(self):
        return f"redis+sentinel://{HOST}:{self.sentinel.port}/{self.name}/0"

    def client(self):
        return self.master.client()

    def start(self):
        self.master.start()
        self._start_replica()
        self.sentinel = Sentinel(Path(self._directory, "sentinel"), self.master).start()
        self.sentinel.call("SENTINEL", "DEBUG", "INFO-PERIOD", 200, "PING-PERIOD", 200)
        return self

    def _start_replica(self):
        self.wire = Proxy(self.master)
        self.replica.options = [*self._options, "--replicaof", HOST, str(self.wire.port)]
        self.replica.start()
        wait_until(lambda: self.replica.call("INFO")["master_link_status"] == "up")
        wait_until(lambda: self.master.call("INFO").get("slave0", {}).get("state") == "online")

    def failover(self, lag=None):
        """Kill the master, promote the replica, and bring the other back.

        The replica has every write, except those that are made while the function `lag` runs.
        """
        wait_until(self._sentinel_sees_replica)
        self.master.call("CLIENT", "PAUSE", 60_000, "WRITE")
        offset = self.master.call("INFO")["master_repl_offset"]
        wait_until(lambda: self.replica.call("INFO")["slave_repl_offset"] >= offset)
        if lag:
            self.wire.hold()
            self.master.call("CLIENT", "UNPAUSE")
            lag()
        self.master.kill()
        self.wire.stop()
        wait_until(lambda: self.sentinel.call("SENTINEL", "FAILOVER", self.name))
        self.master, self.replica = self.replica, self.master
        wait_until(lambda: self.sentinel.call("SENTINEL MASTER", self.name)["port"] == self.master.port)
        self._start_replica()

    def _sentinel_sees_replica(self):
        seen = self.sentinel.call("SENTINEL SLAVES", self.name)
        return any(one["flags"] == "slave" and one["master-link-status"] == "ok" for one in seen)

    def stop(self):
        for server in (self.sentinel, self.replica, self.master, self.wire):
            server.stop()


class Cluster(Running):
    """A Cluster of `size` masters, its `nodes`, that share the slots evenly."""

    SLOTS = 16384

    def __init__(self, directory, *options, size=2):
        self._directory, self._options, self._bus_ports = directory, options, []
        self.nodes = [self._new_node() for _ in range(size)]

    def _new_node(self):
        self._bus_ports.append(port := free_port())
        options = ["--cluster-enabled", "yes", "--cluster-port", port, *self._options]
        return Server(Path(self._directory, str(port)), *options)

    @property
    def url(self):
        return "redis+cluster://" + ",".join(f"{HOST}:{node.port}" for node in self.nodes)

    def client(self):
        return redis.RedisCluster(HOST, self.nodes[0].port, protocol=2)

    def start(self):
        size = len(self.nodes)
        for i, node in enumerate(self.nodes):
            node.start()
            node.call("CLUSTER", "SET-CONFIG-EPOCH", i + 1)
            node.call("CLUSTER", "ADDSLOTSRANGE", self.SLOTS * i // size, self.SLOTS * (i + 1) // size - 1)
            if i:
                node.call("CLUSTER", "MEET", HOST, self.nodes[0].port, self._bus_ports[0])
        wait_until(lambda: all(b"cluster_state:ok" in node.call("CLUSTER", "INFO") for node in self.nodes))
        return self

    def add_node(self):
        """Start a master with no slots, and return it once all nodes know each other."""
        self.nodes.append(new := self._new_node().start())
        for node, bus_port in zip(self.nodes[:-1], self._bus_ports, strict=False):
            new.call("CLUSTER", "MEET", HOST, node.port, bus_port)
        ids = [node.call("CLUSTER", "MYID") for node in self.nodes]
        wait_until(lambda: all(id in node.call("CLUSTER", "NODES") for node in self.nodes for id in ids))
        wait_until(lambda: b"cluster_state:ok" in new.call("CLUSTER", "INFO"))
        return new

    def owner(self, key):
        slot = self.nodes[0].call("CLUSTER", "KEYSLOT", key)
        port = next(owner[1] for low, high, owner, *_ in self.nodes[0].call("CLUSTER", "SLOTS") if low <= slot <= high)
        return next(node for node in self.nodes if node.port == port)

    def move(self, key, target=None, between=lambda: None):
        """Move the slot of `key`, with all that it holds, to another node, by the steps of `redis-cli --cluster`.

        `between` is called before each ten keys, and after the last.
        """
        slot, source = self.nodes[0].call("CLUSTER", "KEYSLOT", key), self.owner(key)
        target = target or next(node for node in self.nodes if node is not source)
        target_id = target.call("CLUSTER", "MYID")
        target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.call("CLUSTER", "MYID"))
        source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        while keys := source.call("CLUSTER", "GETKEYSINSLOT", slot, 10):
            between()
            source.call("MIGRATE", HOST, target.port, "", 0, 10_000, "KEYS", *keys)  # fails if the target has one
        between()
        for node in (target, *self.nodes):
            node.call("CLUSTER", "SETSLOT", slot, "NODE", target_id)

    def stop(self):
        for node in self.nodes:
            node.stop()


class Proxy(Running):
    """A TCP proxy in front of `target`, a `Server` or a port. It listens from the moment it is made.

    `delay` is the seconds added each way, and can be changed at any time. `dropped` counts the replies dropped.
    `rewrite` is a function that changes the bytes of replies.
    """

    def __init__(self, target, delay=0.0):
        self.delay = delay
        self.dropped = 0
        self.rewrite = bytes
        self._flowing = threading.Event()
        self._flowing.set()
        self._forgotten = set()
        self.target = getattr(target, "port", target)
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://{HOST}:{self.port}/0"
        self._lock = threading.Lock()
        self._sockets = set()
        self._drops = []
        _spawn(self._accept)

    def start(self):
        return self

    def drop_next_reply(self, containing=b""):
        """Let the next request that holds these bytes run, then close its connection in place of the reply.

        Returns an event that is set once that has happened.
        """
        done = threading.Event()
        with self._lock:
            self._drops.append((containing, done))
        return done

    def hold(self):
        """Deliver nothing until `resume`."""
        self._flowing.clear()

    def resume(self):
        self._flowing.set()

    def forget(self):
        """Discard all that the open connections carry from now on, and tell neither end, as a NAT does."""
        with self._lock:
            self._forgotten |= self._sockets

    def cut(self):
        """Close every connection. New ones are still accepted."""
        with self._lock:
            sockets = list(self._sockets)
        _shut(*sockets)

    def stop(self):
        _shut(self._listener)
        self._listener.close()
        self.cut()
        self.resume()

    def _accept(self):
        with suppress(OSError):
            while True:
                _spawn(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with suppress(OSError), client, socket.create_connection((HOST, self.target)) as server:
            doomed = []

            def on_request(data):
                with self._lock:
                    drop = next((drop for drop in self._drops if drop[0] in data), None)
                    if drop and not doomed:
                        self._drops.remove(drop)
                        doomed.append(drop)
                return True

            def on_reply(data):
                if not doomed:
                    return True
                with self._lock:
                    # Nothing ran, so wait for the request that follows the load.
                    if data.startswith((b"-NOSCRIPT", b"-ERR Function not found")):
                        self._drops.insert(0, doomed.pop())
                        return True
                    self.dropped += 1
                doomed[0][1].set()
                return False

            with self._lock:
                self._sockets |= {client, server}
            requests = _spawn(self._pump, client, server, on_request)
            self._pump(server, client, on_reply, lambda data: self.rewrite(data))
            requests.join()
            with self._lock:
                self._sockets -= {client, server}

    def _pump(self, source, sink, passes, change=bytes):
        """Reads and writes on separate threads, so that a delay adds latency without limiting throughput."""
        pending = queue.SimpleQueue()

        def deliver():
            with suppress(OSError):
                for due, data in iter(pending.get, None):
                    time.sleep(max(0, due - time.monotonic()))
                    self._flowing.wait()
                    if sink not in self._forgotten:
                        sink.sendall(change(data))
            _shut(source, sink)

        writer = _spawn(deliver)
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(1 << 16)) and passes(data):
                pending.put((time.monotonic() + self.delay, data))
        pending.put(None)
        writer.join()


def _spawn(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _shut(*sockets):
    for one in sockets:
        with suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)
