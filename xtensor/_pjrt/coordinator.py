"""The program that process 0 starts to host XLA's coordination service, and to say who is missing.

XLA aborts a process whose peer is absent or dead, without a way to intercept that, and at once if the service
itself goes. So the service lives here, where it outlasts any process, and each process keeps one connection to
this program, whose closing tells of its death. No tensor passes through it. The lines on a connection are:

    process:      "xtensor/1 INDEX COUNT", then "done" or "failed"; "alive" in answer to "alive?"
    coordinator:  "go HOST", then "finish"; or at any time "alive?" or "stop WHY"

It runs as a script, and imports nothing of xtensor's.
"""

import asyncio
import contextlib
import os
import re
import socket
import sys
from collections.abc import Iterable
from typing import Any

GREETING = "xtensor/1"
ROLL_CALL, PRESENT = "alive?", "alive"
GRACE_SECONDS = 5  # for processes to act on a line


def host_and_port(address: tuple[Any, ...]) -> str:
    return f"[{address[0]}]:{address[1]}" if ":" in address[0] else f"{address[0]}:{address[1]}"


def _named(indices: Iterable[int]) -> str:
    numbers = [str(index) for index in sorted(indices)]
    return f"Process{'es' * (len(numbers) > 1)} {', '.join(numbers)}"


class _Coordinator:
    def __init__(self, count: int, timeout: int) -> None:
        self.count = count
        self.timeout = timeout
        self.members: dict[int, asyncio.StreamWriter] = {}
        self.connections: set[asyncio.Task[Any]] = set()
        self.done: set[int] = set()
        self.present: set[int] = set()
        self.first_failure: str | None = None
        loop = asyncio.get_running_loop()
        self.all_joined, self.first_done = loop.create_future(), loop.create_future()
        self.last_line: asyncio.Future[str] = loop.create_future()

    def end(self, line: str) -> None:
        """The first cause is the one reported."""
        if not self.last_line.done():
            self.last_line.set_result(line)

    def tell_all(self, line: str) -> None:
        for writer in self.members.values():
            writer.write(f"{line}\n".encode())

    async def reached(self, event: asyncio.Future[Any], timeout: int | None) -> bool:
        await asyncio.wait([event, self.last_line], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        return event.done() and not self.last_line.done()

    async def attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            greeting = re.fullmatch(GREETING + r" ([0-9]{1,9}) ([0-9]{1,9})", await _read_line(reader))
            if greeting is None:  # not one of ours
                return
            index, count = int(greeting[1]), int(greeting[2])
            if count != self.count or index >= count:
                self.end(f"stop Process {index} expects {count} processes, but process 0 expects {self.count}.")
            elif index in self.members:
                self.end(f"stop Two processes have the index {index}.")
            if self.last_line.done():
                writer.write(f"{self.last_line.result()}\n".encode())
                return
            self.members[index] = writer
            self.connections.add(asyncio.current_task())  # type: ignore[arg-type]
            if len(self.members) == self.count:
                self.all_joined.set_result(None)
            while line := await _read_line(reader):
                self.hear(index, line)
            self.end(f"stop Process {index} died.")

    def hear(self, index: int, line: str) -> None:
        if line == "done":
            self.done.add(index)
            if not self.first_done.done():
                self.first_done.set_result(index)
            if len(self.done) == self.count:
                self.end("finish")
        elif self.first_failure is None:
            # A death breaks the others' collectives, and their exceptions can arrive before the news of it.
            self.first_failure = f"stop Process {index} ended with an exception."
            self.tell_all(ROLL_CALL)
            asyncio.get_running_loop().call_later(GRACE_SECONDS, self.end, self.first_failure)
        elif line == PRESENT:
            self.present.add(index)
            if len(self.present) == self.count:
                self.end(self.first_failure)

    async def run(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self.attend, sock=listener, backlog=socket.SOMAXCONN)
        everyone = set(range(self.count))
        if await self.reached(self.all_joined, self.timeout):
            server.close()  # XLA's service takes over the port
            # Process 0 may have come by loopback, and the rest by the address that other machines know.
            reached = [self.members[index].get_extra_info("sockname") for index in range(self.count)]
            address = next((each for each in reached if each != reached[0]), reached[0])
            self.service = _start_service(host_and_port(address), self.count, self.timeout)
            self.tell_all(f"go {address[0]}")
            if await self.reached(self.first_done, None):
                await asyncio.wait([self.last_line], timeout=self.timeout)
                self.end(
                    f"stop Process {self.first_done.result()} ended {self.timeout} s ago. "
                    f"{_named(everyone - self.done)} did not, and may be waiting for it."
                )
        self.end(f"stop {_named(everyone - set(self.members))} did not join within {self.timeout} s.")
        self.tell_all(self.last_line.result())
        if self.connections:
            await asyncio.wait(self.connections, timeout=GRACE_SECONDS)


async def _read_line(reader: asyncio.StreamReader) -> str:
    """Empty once the connection is closed or broken."""
    try:
        return (await reader.readline()).decode().strip()
    except (OSError, ValueError):
        return ""


def _start_service(address: str, count: int, timeout: int) -> Any:
    from jaxlib import _jax

    return _jax.get_distributed_runtime_service(
        address, count, heartbeat_timeout=timeout, cluster_register_timeout=timeout, shutdown_timeout=timeout
    )


async def _main(descriptor: int, count: int, timeout: int) -> None:
    coordinator = _Coordinator(count, timeout)
    await coordinator.run(socket.socket(fileno=descriptor))
    os._exit(0)  # the service's destructor would wait for processes that are gone


if __name__ == "__main__":
    asyncio.run(_main(*map(int, sys.argv[1:])))
