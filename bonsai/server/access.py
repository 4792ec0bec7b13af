"""Who may use the server. A web page can make a browser call it, so loopback alone is no guard."""

import hmac
import ipaddress
import socket
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from bonsai.config import Config
from bonsai.server.refusals import refusal
from bonsai.server.static import FILES

_OPEN_PATHS = {"/health", *FILES}
_SOCKET_KEY = "key."  # opens a subprotocol that carries the key, as browsers cannot set a socket's headers


def guarded(app: ASGIApp, config: Config) -> ASGIApp:
    origins = [origin.strip().rstrip("/").lower() for origin in config.allowed_origins]
    machine = socket.gethostname()
    hosts = {
        name.strip().lower()
        for name in ("localhost", config.host, machine, f"{machine}.local", *config.allowed_hosts)
    }

    def objection(connection: HTTPConnection) -> tuple[str, str] | None:
        host, origin = (
            connection.headers.get("host", "").lower(),
            connection.headers.get("origin", "").lower(),
        )
        # An attacker's name can be pointed at this machine, but an address cannot.
        if not ("*" in hosts or (name := _host_name(host)) in hosts or _is_address(name)):
            return "forbidden", f"the host {host[:100]!r} is not in allowed_hosts"
        if origin and origin.partition("://")[2] != host and not {origin, "*"} & set(origins):
            return "forbidden", f"the origin {origin[:100]!r} is not in allowed_origins"
        if (
            config.api_key
            and connection.scope["path"] not in _OPEN_PATHS
            and not _has_key(connection, config.api_key)
        ):
            return "unauthorized", "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
        changes_the_server = connection.scope.get("method") in ("PATCH", "DELETE")
        if changes_the_server and not (config.api_key or _is_local(connection)):
            return "forbidden", "with no api_key, only the server's own machine may change it"
        return None

    async def check(scope: Scope, receive: Receive, send: Send) -> None:
        found = objection(HTTPConnection(scope))
        await (refusal(scope["path"], *found) if found else app)(scope, receive, send)

    return CORSMiddleware(
        check, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["x-request-id"]
    )


def _host_name(header: str) -> str:
    with suppress(ValueError):
        return urlsplit("//" + header).hostname or ""
    return ""


def _is_address(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name) is not None
    return False


def _is_local(connection: HTTPConnection) -> bool:
    """A proxy on this machine speaks for someone else."""
    proxied = "x-forwarded-for" in connection.headers or "forwarded" in connection.headers
    return not proxied and bool(
        connection.client and ipaddress.ip_address(connection.client.host).is_loopback
    )


def _has_key(connection: HTTPConnection, key: str) -> bool:
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    offered = [token.strip() if scheme.lower() == "bearer" else "", connection.headers.get("x-api-key", "")]
    protocols = connection.scope.get("subprotocols", ())
    offered += (unquote(each.removeprefix(_SOCKET_KEY)) for each in protocols if each.startswith(_SOCKET_KEY))
    return any(hmac.compare_digest(each.encode(), key.encode()) for each in offered)
