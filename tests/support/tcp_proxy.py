"""A TCP proxy on loopback that simulates network faults."""

import socket
import threading
from contextlib import suppress

from tests.support.processes import reserve_port


class TcpProxy:
    """Forwards connections from `address` to `target_port` on loopback."""

    def __init__(self, target_port):
        self.target_port = target_port
        self.port = reserve_port()
        self.address = f"127.0.0.1:{self.port}"
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._sockets = set()
        self._refusing = False
        self._forwarding = threading.Event()
        self._forwarding.set()
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def disconnect(self):
        """Close all connections, and close new ones immediately."""
        self._refusing = True
        for connection in list(self._sockets):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def stall(self):
        """Stop forwarding data, and leave the connections open."""
        self._forwarding.clear()

    def restore_connection(self):
        """Undo `disconnect` and `stall`."""
        self._refusing = False
        self._forwarding.set()

    def close(self):
        """Close all connections and stop listening."""
        self.disconnect()
        self._forwarding.set()
        self._listener.shutdown(socket.SHUT_RDWR)

    def _accept_connections(self):
        with self._listener, suppress(OSError):
            while True:
                downstream, _ = self._listener.accept()
                threading.Thread(target=self._relay_connection, args=(downstream,), daemon=True).start()

    def _relay_connection(self, downstream):
        with downstream, suppress(OSError), socket.create_connection(("127.0.0.1", self.target_port)) as upstream:
            self._sockets.add(downstream)
            if not self._refusing:
                response_thread = threading.Thread(target=self._copy_data, args=(upstream, downstream), daemon=True)
                response_thread.start()
                self._copy_data(downstream, upstream)
                response_thread.join()
        self._sockets.discard(downstream)

    def _copy_data(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self._forwarding.wait()
                sink.sendall(data)
        for connection in (source, sink):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
