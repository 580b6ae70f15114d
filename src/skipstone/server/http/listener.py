"""The server's socket. It is claimed before a model loads, and opened to clients after."""

import errno
import ipaddress
import socket

from skipstone.errors import ConfigError

_REMEDIES = {
    errno.EADDRINUSE: "Stop the program that uses it, or choose another with --port.",
    errno.EACCES: "Choose a port above 1023 with --port.",
}
_HOST_REMEDY = "Give --host an address of this machine, such as 127.0.0.1."


def claim(host: str, port: int) -> socket.socket:
    """A socket that holds the address, but refuses connections until `listen`."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot resolve the host {host!r}: {error}. {_HOST_REMEDY}") from None
    # Of a name's addresses, IPv4 is the one that every client tries.
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    sock = None
    try:
        sock = socket.socket(family, kind, protocol)
        try:
            sock.bind(address)
        except OSError:
            # A server that just stopped leaves its connections behind. Sharing is the last resort,
            # because Linux remembers it and may let a second server bind while this one loads.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(address)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except OSError as error:
        if sock is not None:
            sock.close()
        raise _explain(error, host, port) from None
    return sock


def listen(sock: socket.socket) -> None:
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.listen()
    except OSError as error:
        raise _explain(error, *sock.getsockname()[:2]) from None


def url_of(sock: socket.socket) -> str:
    """Where a client on this machine reaches the socket."""
    host, port = sock.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _explain(error: OSError, host: str, port: int) -> ConfigError:
    remedy = _REMEDIES.get(error.errno or 0, _HOST_REMEDY)
    return ConfigError(f"Cannot listen on {host} port {port}: {error.strerror}. {remedy}")
