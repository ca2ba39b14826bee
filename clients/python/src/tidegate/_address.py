"""Finds the end user's address behind trusted proxies, by the same rules as a policy's `client_ip`."""

import logging
import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from ._errors import ConfigurationError, log_throttled

_ADDRESS_WITH_PORT = re.compile(r"\[(.*)\](?::\w+)?|([^:]*):\w+")
_FORWARDED_FOR = re.compile(r"(?:^|;)\s*for=([^;]*)", re.IGNORECASE)


class AddressResolver:
    def __init__(self, trusted_proxies: Iterable[str], header: str) -> None:
        self.header = header.strip().lower()
        try:
            self._trusted = [ip_network(network.strip(), strict=False) for network in trusted_proxies]
        except ValueError as error:
            raise ConfigurationError(f"`trusted_proxies`: {error}") from error
        if any(network.prefixlen == 0 for network in self._trusted):
            raise ConfigurationError("`trusted_proxies`: a /0 would let every client choose its address")

    def resolve(self, peer: str | None, forwarded: str) -> str:
        """Walks the header from the right for as long as the address is trusted. The rest is the client's own claim."""
        # A peer on a Unix socket has no address. Peers with an unreadable one share a counter.
        address = _parse(peer or "127.0.0.1") or IPv4Address(0)
        if forwarded and address.is_private and not self._trusted:
            message = "Requests have `%s`, but `trusted_proxies` is not set, so their clients all count as %s"
            # Some servers have already put the header's last address in place of the peer.
            if address != self._parse_hop(forwarded.rpartition(",")[2]):
                log_throttled(logging.WARNING, self.header, message, address)
        for hop in reversed(forwarded.split(",")):
            if not any(address in network for network in self._trusted) or not (previous := self._parse_hop(hop)):
                break
            address = previous
        return str(address)

    def _parse_hop(self, hop: str) -> IPv4Address | IPv6Address | None:
        if self.header == "forwarded":
            return _parse(match[1]) if (match := _FORWARDED_FOR.search(hop)) else None
        # CloudFront always adds a port, and puts no brackets around an IPv6 address.
        return _parse(hop.rpartition(":")[0] if self.header == "cloudfront-viewer-address" else hop)


def _parse(text: str) -> IPv4Address | IPv6Address | None:
    text = text.strip().strip('"')
    if match := _ADDRESS_WITH_PORT.fullmatch(text):
        text = match[1] or match[2] or ""
    try:
        address = ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
