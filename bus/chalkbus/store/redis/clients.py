"""From a `redis_url` to a redis-py client that never resends by itself."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

from redis.asyncio import Redis, RedisCluster, SSLConnection
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from chalkbus.core import variables
from chalkbus.core.errors import ConfigError

Address = tuple[str, int]

SOCKET_TIMEOUT = 5.0
_FORMS = (
    "redis://HOST:PORT, rediss://HOST:PORT, unix:///PATH, "
    "redis+sentinel://HOST:PORT,HOST:PORT/NAME or redis+cluster://HOST:PORT"
)


@dataclass(repr=False)
class SentinelSetup:
    """A `redis+sentinel://` URL. Only the sentinels know the primary's address."""

    name: str
    sentinels: list[Address]
    sentinel_options: dict[str, Any]
    primary_options: dict[str, Any]

    def open_sentinel(self, at: Address) -> Redis:
        return _closing_promptly(Redis(host=at[0], port=at[1], **self.sentinel_options))

    def open_primary(self, at: Address) -> Redis:
        return _closing_promptly(Redis(host=at[0], port=at[1], **self.primary_options))


class _TlsConnection(SSLConnection):
    async def disconnect(self, nowait: bool = False, *args: Any, **options: Any) -> None:
        """TLS takes a round trip to close, and the event loop may end before that."""
        writer = self._writer
        await super().disconnect(nowait, *args, **options)
        if nowait and writer:
            writer.transport.abort()


def _closing_promptly(client: Redis) -> Redis:
    if client.connection_pool.connection_class is SSLConnection:
        client.connection_pool.connection_class = _TlsConnection
    return client


def address(url: str) -> str:
    """The URL without its credentials, for messages."""
    scheme, separator, rest = url.partition("://")
    return f"{scheme}{separator}{rest.rpartition('@')[2].partition('?')[0]}"


def open_client(url: str) -> Redis | RedisCluster | SentinelSetup:
    """Nothing is connected yet."""
    options: dict[str, Any] = {
        "protocol": 2,
        "socket_timeout": SOCKET_TIMEOUT,
        "socket_connect_timeout": SOCKET_TIMEOUT,
        "retry": Retry(NoBackoff(), 0),
        "max_connections": 10_000,
    }
    try:
        parts = urlsplit(url)
        variables.hide(unquote(parts.password or ""))
        if parts.scheme in ("redis", "rediss", "unix"):
            return _closing_promptly(Redis.from_url(url, **options))
        return _open_many(url, options)
    except (ValueError, TypeError):
        raise ConfigError(
            f"redis_url is not one of {_FORMS} (percent-encode special characters in a password)"
        ) from None


def _open_many(url: str, options: dict[str, Any]) -> RedisCluster | SentinelSetup:
    parts = urlsplit(url)
    scheme, _, kind = parts.scheme.partition("+")
    if scheme not in ("redis", "rediss") or kind not in ("sentinel", "cluster"):
        raise ValueError(parts.scheme)
    user, at, hosts = parts.netloc.rpartition("@")
    nodes = [
        (node.hostname or "127.0.0.1", node.port or (26379 if kind == "sentinel" else 6379))
        for node in (urlsplit(f"//{host}") for host in hosts.split(","))
    ]
    given: dict[str, Any] = dict(parse_url(f"redis://{user}{at}host?{parts.query}"))
    del given["host"]
    options |= given | ({"ssl": True} if scheme == "rediss" else {})
    if kind == "cluster":
        return RedisCluster(
            startup_nodes=[ClusterNode(*node) for node in nodes],
            require_full_coverage=False,
            **options,
        )

    name, _, database = parts.path.strip("/").partition("/")
    if not name:
        raise ValueError("no name")
    own = {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    variables.hide(own["password"] or "")
    # A sentinel that hangs delays the first request by this much.
    own |= {"socket_timeout": 1.0, "socket_connect_timeout": 1.0}
    setup = SentinelSetup(name, nodes, options | own, options | {"db": int(database or 0)})
    setup.open_sentinel(nodes[0])  # raises TypeError for an unknown option
    return setup
