"""Where a server listens, and who may talk to it."""

import hashlib
import hmac
import ipaddress
import os
import secrets
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from ..base.errors import DarknetError

TOKEN_VARIABLE = "DARKNET_PY_TOKEN"


class Listener:
    """A listening socket. Off loopback it has a token, which is made up if the user has set none."""

    def __init__(self, host: str, port: int) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self.socket = socket.create_server((host.strip("[]"), port), family=family, backlog=1024)
        except (OSError, OverflowError, TypeError) as error:  # the last two are for a port or a name that cannot be
            cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
            raise DarknetError(f"cannot listen on port {port} of {host}: {cause}") from error
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or an answer's body lags its head by 40 ms
        self.address = ipaddress.ip_address(self.socket.getsockname()[0])
        self.port: int = self.socket.getsockname()[1]
        self._chosen_token = os.environ.get(TOKEN_VARIABLE, "").strip()
        self.token = self._chosen_token or ("" if self.address.is_loopback else secrets.token_hex(24))

    def url(self, host: str | None = None) -> str:
        host = host or str(self.address)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    def links(self) -> list[str]:
        """What a browser opens to get in. A token that the user chose is not spelt out, or it would land in logs."""
        token = f"${TOKEN_VARIABLE}" if self._chosen_token else self.token
        hosts = ["localhost", socket.gethostname()] if self.address.is_unspecified else [str(self.address)]
        return [f"{self.url(host)}/?token={token}" for host in hosts] if self.token else []

    @property
    def cookie(self) -> tuple[str, str]:
        """Its name and its value. A browser sends a cookie to every port of a host, so the name has the port."""
        return f"darknet_py_{self.port}", _digest(self.token)

    def admits(self, token: object = "", cookie: str = "") -> bool:
        """Whether no token is needed, or this is the token or its cookie."""
        proof = _digest(self.token).encode()
        has_token = hmac.compare_digest(_digest(str(token)).encode(), proof)
        return not self.token or has_token or hmac.compare_digest(cookie.encode(), proof)

    def why_foreign(self, host: str | None, origin: str | None) -> str | None:
        """Why a request with these headers may come from another site's page, which is then refused.

        A browser names that site in `Origin`. A site that has pointed its own name at loopback shows in `Host` instead.
        """
        if origin is not None and origin.partition("://")[2] != host:
            return "a page from another site may not use this server"
        if host is not None and self.address.is_loopback and not _is_loopback(host):
            return f"this server answers only under the name localhost or {self.address}"
        return None


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    return False


def _digest(token: str) -> str:
    """A + counts as a blank, which it becomes when a token in Base64 is pasted into a link."""
    return hashlib.sha256(token.replace("+", " ").encode(errors="replace")).hexdigest()
