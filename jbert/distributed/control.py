"""A connection from every host to host 0, for the little that hosts tell each other outside the compiled step.

JAX's runtime carries the training. But when a host is missing it aborts, late and without saying which, so the hosts
meet here first. They use the coordinator's port, which JAX takes over once they are all connected.
"""

import contextlib
import json
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from jbert.errors import EXIT_RUN_AGAIN, StoppedError, UserError

# The system's probes find a machine that has vanished within half a minute, however busy Python is.
_PROBES = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}
_GREETING_SECONDS = 5
_LONGEST_MESSAGE = 2**26


class Place(NamedTuple):
    """One host's place in a run."""

    coordinator: str  # HOST:PORT of host 0
    hosts: int
    number: int  # from 0

    @property
    def address(self) -> tuple[str, int]:
        host, _, port = self.coordinator.rpartition(":")
        return host.strip("[]"), int(port)

    @property
    def on_loopback(self) -> bool:
        return self.address[0] in ("localhost", "::1") or self.address[0].startswith("127.")


class _Line:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _PROBES.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._connection, self._reader, self._sending = connection, connection.makefile("rb"), threading.Lock()
        self.name = "host 0"
        self.is_busy: bool | None = None  # by its last pulse; None if it has sent none since that was read
        self.messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()

    def next_value(self) -> Any:
        if "value" not in (message := self.messages.get()):
            raise StoppedError(f"{self.name} has left. The same command resumes from the last checkpoint.")
        return message["value"]

    def send(self, **message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):  # the listener reports a broken line
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, timeout: float | None = None) -> dict[str, Any]:
        """Return the next message, or an empty one if the connection is broken."""
        try:
            self._connection.settimeout(timeout)
            message = json.loads(self._reader.readline(_LONGEST_MESSAGE))
        except (OSError, ValueError):
            return {}
        return message if isinstance(message, dict) else {}


class ControlChannel:
    """A channel that carries JSON values, and news of a failure, between the hosts."""

    def __init__(self, place: Place, timeout: float, on_failure: Callable[[str, int], None]) -> None:
        """Wait until all hosts are there. `on_failure` is called in another thread, with the news and a status."""
        self.place, self._on_failure = place, on_failure
        self.name = f"host {place.number} ({socket.gethostname()})"
        deadline = time.monotonic() + timeout
        self._lines: list[_Line] = []
        try:
            self._lines = [self._call(deadline)] if place.number else self._await_others(deadline)
        except TimeoutError as missing:
            raise StoppedError(
                f"After {timeout:g} s, {missing}. Start the same command on all {place.hosts} hosts, check that they "
                f"reach {place.coordinator}, or allow more time with --start-timeout."
            ) from None
        for line in self._lines:
            threading.Thread(target=self._listen, args=(line,), name="jbert-control", daemon=True).start()

    def gather(self, value: Any) -> list[Any]:
        """Return every host's value, once all have given one."""
        if self.place.number:
            self._send(value=value)
            return list(self._lines[0].next_value())
        values = [json.loads(json.dumps(value)), *(line.next_value() for line in self._lines)]
        self._send(value=values)
        return values

    def report(self, news: str, status: int) -> None:
        self._send(news=news, status=status)

    def pulse(self, is_busy: bool) -> dict[str, bool | None]:
        """Show that this host is alive. Return whether each host at a line's end is busy, or None for a silent one.

        Host 0 counts as busy while any host is.
        """
        others = {}
        for line in self._lines:
            others[line.name], line.is_busy = line.is_busy, None
        self._send(busy=is_busy or (not self.place.number and any(others.values())))
        return others

    def leave(self) -> None:
        self._send(leaves=True)

    def _send(self, **message: Any) -> None:
        for line in self._lines:
            line.send(**message)

    def _listen(self, line: _Line) -> None:
        while (message := line.receive()).keys() & {"value", "busy"}:
            if "value" in message:
                line.messages.put(message)
            else:
                line.is_busy = message["busy"]
        if "leaves" in message:
            line.messages.put(message)
        else:
            news = message.get("news", f"Lost {line.name}. The same command resumes from the last checkpoint.")
            status = message.get("status", EXIT_RUN_AGAIN)
            if not self.place.number:
                self.report(news, status)
            self._on_failure(news, status)

    def _call(self, deadline: float) -> _Line:
        while time.monotonic() < deadline:
            answer = {}
            with contextlib.suppress(OSError):
                line = _Line(socket.create_connection(self.place.address, _GREETING_SECONDS))
                line.send(index=self.place.number, hosts=self.place.hosts, name=self.name)
                answer = line.receive(max(deadline - time.monotonic(), 0) + _GREETING_SECONDS)
            if "complete" in answer:
                return line
            if "mistake" in answer:
                raise UserError(answer["mistake"])
            if "missing" in answer:
                raise TimeoutError(answer["missing"])
            time.sleep(0.2)
        raise TimeoutError("host 0 has not started, or still waits for another")

    def _await_others(self, deadline: float) -> list[_Line]:
        lines: dict[int, _Line] = {}
        with self._server() as server:
            while missing := [index for index in range(1, self.place.hosts) if index not in lines]:
                try:
                    server.settimeout(max(deadline - time.monotonic(), 0.01))
                    line = _Line(server.accept()[0])
                except TimeoutError:
                    self._send(missing=(news := f"host {', '.join(map(str, missing))} has not started"))
                    raise TimeoutError(news) from None
                greeting = line.receive(_GREETING_SECONDS)
                if greeting.keys() != {"index", "hosts", "name"}:
                    continue
                line.name, lines[greeting["index"]] = greeting["name"], line
                self._lines.append(line)
                if greeting["hosts"] != self.place.hosts or greeting["index"] not in missing:
                    mistake = (
                        f"{line.name} of {greeting['hosts']} does not fit: host 0 counts {self.place.hosts} hosts and "
                        f"waits for {', '.join(map(str, missing))}. Give all the same --hosts, and each its own "
                        "--host-index."
                    )
                    self._send(mistake=mistake)
                    raise UserError(mistake)
        self._send(complete=True)
        return [lines[index] for index in sorted(lines)]

    def _server(self) -> socket.socket:
        host, port = self.place.address
        both_families = not self.place.on_loopback and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both_families or ":" in host else socket.AF_INET
        try:
            address = (host if self.place.on_loopback else "", port)
            return socket.create_server(address, family=family, backlog=self.place.hosts, dualstack_ipv6=both_families)
        except OSError as error:
            raise UserError(
                f"Host 0 cannot listen on port {port} ({error.strerror}). "
                "Stop the run that uses it, or give --coordinator another port."
            ) from None
