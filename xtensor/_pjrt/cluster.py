"""This process's membership of a job of several. See `coordinator` for the other end."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import ipaddress
import itertools
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from xtensor._pjrt import coordinator
from xtensor._pjrt.bindings import XlaError, xla
from xtensor._pjrt.coordinator import GRACE_SECONDS, GREETING, PRESENT, ROLL_CALL, host_and_port
from xtensor._pjrt.failures import summarize
from xtensor.errors import DeviceError

_RETRY_SECONDS = 0.1
_FOREVER_MS = 2**31 - 1  # 24 days
_COORDINATOR_GONE = "The coordinator, which process 0 started, is gone."


class Meeting(NamedTuple):
    """Where the processes find each other."""

    host: str
    port: int
    one_machine: bool
    at_store: bool  # the port is that of torchrun's store, through which process 0 tells of one that was free


class Cluster:
    """Joins the job, and ends this process if another one dies."""

    def __init__(self, meeting: Meeting, index: int, count: int, timeout: int, gpus: Sequence[int] | None) -> None:
        self.index, self.count, self.timeout = index, count, timeout
        self._gpus = gpus
        self._failing = False
        self._barriers = itertools.count()
        self._coordinator: Any
        self._coordinator, port = _start_coordinator(meeting, count, timeout) if index == 0 else (None, meeting.port)
        if meeting.at_store:
            port = _share_port(meeting, port if index == 0 else None, timeout)
        self._socket = _connect(meeting.host, port, timeout)
        self._lines = self._socket.makefile(errors="replace")
        service_host = self._wait_for_others()
        self._own_host, peer = self._socket.getsockname()[0], self._socket.getpeername()
        if _is_loopback(peer[0]) and peer[0] != service_host:  # other machines know this one by that address
            self._own_host, peer = service_host, (service_host, port)
        self._watcher = threading.Thread(target=self._watch, name="xtensor-cluster", daemon=True)
        self._watcher.start()
        # gRPC would otherwise send these connections to the user's HTTP proxy.
        os.environ["no_grpc_proxy"] = ",".join(filter(None, [os.environ.get("no_grpc_proxy"), peer[0]]))  # noqa: SIM112
        self._client = xla.get_distributed_runtime_client(
            host_and_port(peer),
            index,
            init_timeout=timeout,
            heartbeat_timeout=timeout,
            shutdown_timeout=timeout,
            shutdown_on_destruction=False,
        )
        self._client.connect()
        self.active = True
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._disown)

    def cpu_options(self) -> dict[str, Any]:
        """Gloo listens only on the interface that reaches the coordinator."""
        collectives = xla.make_gloo_tcp_collectives(self._client, hostname=self._own_host)
        return {**self._node_options(), "collectives": collectives}

    def cuda_options(self) -> dict[str, Any]:
        return self._node_options() | ({} if self._gpus is None else {"visible_devices": list(self._gpus)})

    def _node_options(self) -> dict[str, Any]:
        return {"distributed_client": self._client, "node_id": self.index, "num_nodes": self.count}

    def barrier(self) -> None:
        try:
            self._client.wait_at_barrier(f"xtensor/{next(self._barriers)}", _FOREVER_MS)
        except XlaError as error:
            raise DeviceError(f"[barrier] Not every process arrived: {summarize(error)}") from None

    def exchange(self, key: str, text: str, other: int) -> str | None:
        """Publishes `text`, and returns what the process `other` publishes under `key`, unless it does not in time."""
        if not self.active:
            raise DeviceError("This process has left its job, so it cannot use the devices of others. Use its own.")
        self._client.key_value_set(f"xtensor/{key}/{self.index}", text, allow_overwrite=True)
        try:
            return self._client.blocking_key_value_get(f"xtensor/{key}/{other}", self.timeout * 1000)
        except XlaError:
            return None

    def leave(self) -> None:
        """Waits until every process is leaving."""
        if self.active:
            self.active = False
            self._say("done")
            self._watcher.join()
            self._client.shutdown()
            self._close()

    def _wait_for_others(self) -> str:
        """Gives the host at which XLA's service listens."""
        self._socket.settimeout(self.timeout + GRACE_SECONDS)
        self._say(f"{GREETING} {self.index} {self.count}")
        line = self._hear()
        if not line.startswith("go "):
            self._close()
            problem = _cause(line, "What listens at the coordinator's address did not answer as process 0 would.")
            raise DeviceError(
                f"[initialize] {problem} Start every process with one address and count, and an index of its own."
            )
        self._socket.settimeout(None)
        return line.removeprefix("go ")

    def _watch(self) -> None:
        while (line := self._hear()) == ROLL_CALL:
            self._say(PRESENT)
        if line == "finish":
            return
        message = f"xtensor.distributed: {_cause(line, _COORDINATOR_GONE)} Stopping process {self.index}.\n"
        with contextlib.suppress(Exception):
            os.write(2, message.encode())
            sys.stdout.flush()
        if not self._failing:
            # The main thread may be inside a collective that will never return, where no exception reaches it.
            os._exit(1)

    def _at_exit(self) -> None:
        if self.active and hasattr(sys, "last_value"):  # an exception reached the top
            self.active, self._failing = False, True
            self._say("failed")
            self._watcher.join()
            self._socket.detach()  # open until this process is gone, so that the service outlasts it
        self.leave()

    def _say(self, line: str) -> None:
        with contextlib.suppress(OSError):  # the next read finds the connection closed
            self._socket.sendall(f"{line}\n".encode())

    def _hear(self) -> str:
        try:
            return self._lines.readline(1 << 16).strip()
        except OSError:
            return ""

    def _close(self) -> None:
        self._lines.close()
        self._socket.close()
        if self._coordinator is not None:
            self._coordinator.wait()

    def _disown(self) -> None:
        """A forked child must not keep the connection open, which would hide its parent's death."""
        if self.active:
            self.active = False
            os.close(self._socket.detach())


def _cause(line: str, otherwise: str) -> str:
    return line.removeprefix("stop ") if line.startswith("stop ") else otherwise


def _is_loopback(host: str) -> bool:
    """Judges `host` as it is written, without resolving it."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".").endswith("localhost")


def _share_port(meeting: Meeting, port: int | None, timeout: int) -> int:
    from torch.distributed import TCPStore  # torchrun started this process, so PyTorch is there

    key = f"xtensor/port/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    try:
        store = TCPStore(meeting.host, meeting.port, timeout=datetime.timedelta(seconds=timeout))
        if port is not None:
            store.set(key, str(port))
        return int(store.get(key))
    except RuntimeError as error:
        raise DeviceError(
            f"[initialize] Process 0 did not give its port through torchrun's store within {timeout} s: "
            f"{summarize(error)}. Check that it runs, or pass coordinator_address."
        ) from None


def _start_coordinator(meeting: Meeting, count: int, timeout: int) -> tuple[subprocess.Popen[bytes], int]:
    host, port = meeting.host, 0 if meeting.at_store else meeting.port
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if _is_loopback(str(address[0])) and not (_is_loopback(host) or meeting.one_machine):
            address = ("", port)  # Debian maps a machine's own name to 127.0.1.1, which the others do not mean by it
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        raise DeviceError(
            f"[initialize] Process 0 cannot listen at {host_and_port((host, port))}: {error}. "
            "Give an address of its own machine, with a free port."
        ) from None
    with listener:
        process = subprocess.Popen(
            [sys.executable, "-P", coordinator.__file__, *map(str, (listener.fileno(), count, timeout))],
            env={"TF_CPP_MIN_LOG_LEVEL": "1", **os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # so that a signal to this process's group leaves it to report that
        )
        return process, listener.getsockname()[1]


def _connect(host: str, port: int, timeout: int) -> socket.socket:
    deadline = time.monotonic() + timeout
    while True:
        try:
            return socket.create_connection((host, port), max(deadline - time.monotonic(), _RETRY_SECONDS))
        except (OSError, UnicodeError) as error:
            if time.monotonic() >= deadline:
                raise DeviceError(
                    f"[initialize] Process 0 did not answer at {host_and_port((host, port))} within {timeout} s: "
                    f"{error}. Check that it runs, and that this machine can reach that address."
                ) from None
            time.sleep(_RETRY_SECONDS)
