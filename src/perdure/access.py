"""The checks that Perdure's servers make on a request's headers."""

import hmac
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def host_of(address: str) -> str | None:
    """Any web page can make a browser call loopback, directly or under a name that it has pointed there."""
    try:
        return None if "@" in address else urlsplit(address).hostname
    except ValueError:
        return None


def has_token(headers: Mapping[str, str], token: str) -> bool:
    return hmac.compare_digest(headers.get("authorization", "").encode(), f"Bearer {token}".encode())


def fits(headers: Mapping[str, str], most: int) -> bool:
    """Whether the request's body is known to be at most `most` bytes long."""
    length = headers.get("content-length", "0")
    return "transfer-encoding" not in headers and length.isdecimal() and len(length) <= 12 and int(length) <= most
