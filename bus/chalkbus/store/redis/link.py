"""The connection to one namespace: runs its scripts, and resends those that are safe to repeat."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any, Self

from redis import exceptions
from redis.asyncio import RedisCluster

from chalkbus.core.errors import BusUnavailable, ChalkbusError, ConfigError
from chalkbus.core.messages import FORMAT
from chalkbus.core.settings import Settings
from chalkbus.core.variables import redact
from chalkbus.store.blobs.blobs import Blobs
from chalkbus.store.redis.channel import Channel
from chalkbus.store.redis.clients import SentinelSetup, address, open_client
from chalkbus.store.redis.scripts import Arg as Arg
from chalkbus.store.redis.scripts import fit_arguments, load_script
from chalkbus.store.redis.sentinels import Sentinels

PATIENCE = 10.0  # seconds for which a call is retried during a restart or a failover
_CONNECTIONS = 4  # for scripts
_READERS = 5000  # each has a connection of its own while it blocks
_TRANSIENT = (
    OSError,
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.ClusterError,
    exceptions.TryAgainError,
    exceptions.AskError,
    exceptions.RedisClusterException,
)
_TRANSIENT_REPLIES = ("BUSY ", "MISCONF", "NOREPLICAS", "UNBLOCKED", "MASTERDOWN", "READONLY")


class RedisFull(BusUnavailable):
    """Redis is at its memory limit. The script that met it wrote nothing."""


class RedisRefused(ChalkbusError):
    """Redis answered with an error that a retry will not cure."""


class Link:
    def __init__(self, url: str, namespace: str, client: Any = None) -> None:
        self.url = url
        self.namespace = namespace
        self.prefix = f"{{{namespace}}}:"
        self.skew = 0  # milliseconds by which chalkbus.testing has moved the clock
        self.blobs = Blobs(self, Settings())  # a publisher gives it the project's settings
        self._offset = 0.0
        self._info_refused_until = 0.0
        # While a cluster moves the slot, a script with one key would run on the new node and see
        # half of the data. With two, of which one never exists, it gets TRYAGAIN until the end.
        self._keys = (2, self.prefix, f"{self.prefix}format")
        client = open_client(url) if client is None else client
        self._sentinels: Sentinels | None = None
        if isinstance(client, SentinelSetup):
            self._sentinels, client = Sentinels(client, self._move_to), None
        self._use(client)

    def _use(self, client: Any) -> None:
        self._client = client
        self._channel = Channel(client, _CONNECTIONS)
        self._readers = Channel(client, _READERS)

    async def _move_to(self, client: Any) -> None:
        previous = self._client, self._channel, self._readers
        self._use(client)
        await _close(*previous)

    async def __aenter__(self) -> Self:
        """Connect. It refuses a server that is too old, and data that a later version wrote."""
        try:
            _, stored, old = await self.run_and_set_clock("hello")
            if old:
                await self._refuse_old_server()
            if stored and int(stored) > FORMAT:
                raise ConfigError(
                    f"the namespace '{self.namespace}' holds data of format {int(stored)}, "
                    f"and this version reads format {FORMAT}: upgrade chalkbus"
                )
        except BaseException:
            await self.close()
            raise
        return self

    async def _refuse_old_server(self) -> None:
        version = str((await self.info("server")).get("redis_version", "6.2 or older"))
        if int(version.partition(".")[0]) < 7:
            raise ConfigError(
                f"Redis at {address(self.url)} is version {version}: "
                "chalkbus needs Redis 7.0 or later, or Valkey"
            )

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        if self._sentinels:
            await self._sentinels.close()
        await _close(self._client, self._channel, self._readers)

    def now(self) -> float:
        """Redis's clock in seconds. Deadlines use it, so that machines need not agree."""
        return time.time() + self._offset + self.skew / 1000

    async def run_and_set_clock(self, script: str, *args: Arg) -> Any:
        """Try once a script whose reply, unless it is empty, begins with Redis's time."""
        skew = self.skew  # it may move before the reply comes
        if reply := await self.run(script, *args, patience=0):
            self._offset = (reply[0] - skew) / 1000 - time.time()
        return reply

    async def run(
        self, script: str, *args: Arg, patience: float = PATIENCE, past_limit: bool = True
    ) -> Any:
        """Run SCRIPT.lua. Pass `patience=0` unless it is safe to run twice.

        It runs even if Redis is over `maxmemory`, since otherwise nothing could drain. New work
        passes `past_limit=False`, and gets `RedisFull`.
        """
        args = fit_arguments((self.skew, *args))

        async def send() -> Any:
            execute = self._channel.execute
            try:
                return await execute("EVALSHA", sha, *self._keys, *args)
            except exceptions.NoScriptError:
                return await execute("EVAL", source, *self._keys, *args)

        try:
            sha, source = load_script(script)
            return await self._retry(send, patience)
        except RedisFull:
            if not past_limit:
                raise
            sha, source = load_script(script, past_limit=True)
            return await self._retry(send, patience)

    async def run_replicated(
        self, replicas: int, script: str, *args: Arg, past_limit: bool
    ) -> tuple[Any, int]:
        """Like `run`, and also how many replicas had the writes within two seconds."""
        _, source = load_script(script, past_limit=past_limit)
        args = fit_arguments((self.skew, *args))

        async def send() -> Any:
            # WAIT covers the writes of its own connection, so the two share a pipeline.
            node = await self._node()
            pipeline = self._client.pipeline(transaction=False)
            pipeline.execute_command("EVAL", source, *self._keys, *args)
            pipeline.execute_command("WAIT", replicas, 2000, **node)
            if not node:
                try:
                    return await pipeline.execute()
                except exceptions.ReadOnlyError:  # the address may lead to a new master by now
                    await self._client.connection_pool.disconnect(inuse_connections=False)
                    raise
            try:
                # Redirected by itself, the script would leave WAIT behind on the wrong node.
                return await pipeline.execute(allow_redirections=False)
            except exceptions.AskError:
                await self.run("hello", patience=0)  # follows the redirection, and learns from it
                raise

        reply, acknowledged = await self._retry(send, PATIENCE)
        return reply, acknowledged

    async def command(self, name: str, key: str, *args: Arg, patience: float = PATIENCE) -> Any:
        """One command on one key of the namespace. The reply is RESP2's, with bytes for text."""
        return (await self.run("command", name, key, *args, patience=patience))[0]

    async def wait(self, cursors: dict[str, str], timeout: float, count: int = 1) -> list[Any]:
        """Block until a stream has entries past its cursor: rows of (key, entry id, fields)."""
        keys, block = [self.prefix + key for key in cursors], max(1, round(timeout * 1000))
        command = ("XREAD", "COUNT", count, "BLOCK", block, "STREAMS", *keys, *cursors.values())
        reply = await self._retry(lambda: self._readers.execute(*command), 0)
        return [
            (key.decode().removeprefix(self.prefix), entry.decode(), pairs(fields))
            for key, entries in reply or ()
            for entry, fields in entries
        ]

    async def info(self, *sections: str) -> dict[str, Any]:
        """INFO of the server that holds the namespace, or nothing where that is not allowed."""

        async def send() -> Any:
            return await self._client.info(*sections, **await self._node())

        # Each refusal is an entry in the server's ACL LOG, so it is not asked again soon.
        if time.monotonic() >= self._info_refused_until:
            try:
                return dict(await self._retry(send, 0))
            except RedisRefused:
                self._info_refused_until = time.monotonic() + 600
        return {}

    async def _node(self) -> dict[str, Any]:
        if not isinstance(self._client, RedisCluster):
            return {}
        await self._client.initialize()
        return {"target_nodes": self._client.get_node_from_key(self.prefix)}

    async def _retry(self, send: Callable[[], Awaitable[Any]], patience: float) -> Any:
        give_up, pause = time.monotonic() + patience, 0.02
        while True:
            try:
                return await (self._sentinels.send(send) if self._sentinels else send())
            except (OSError, exceptions.RedisError, exceptions.RedisClusterException) as error:
                problem = self._translate(error)
                if type(problem) is not BusUnavailable or time.monotonic() + pause > give_up:
                    raise problem from None
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, 0.25)

    def _translate(self, error: Exception) -> ChalkbusError:
        where, text = f"Redis at {address(self.url)}", redact(str(error))
        if isinstance(error, exceptions.OutOfMemoryError) or "OOM command not allowed" in text:
            return RedisFull(f"{where} is out of memory: raise maxmemory")
        if isinstance(error, exceptions.AuthenticationError):
            return RedisRefused(f"{where} refused the credentials in redis_url: {text}")
        moved = isinstance(error, exceptions.MovedError) or text.startswith("MOVED ")
        if moved and "+cluster" not in self.url:
            return RedisRefused(f"{where} is a cluster: write redis+cluster:// in redis_url")
        if isinstance(error, _TRANSIENT) or text.startswith(_TRANSIENT_REPLIES):
            return BusUnavailable(f"{where} does not answer: {text}")
        return RedisRefused(f"{where} refused a command: {text}")


async def _close(client: Any, *channels: Channel) -> None:
    for channel in channels:
        await channel.close()
    if client:
        await client.aclose()


def pairs(flat: list[bytes]) -> dict[bytes, bytes]:
    """A hash or the fields of an entry, from the flat list in which scripts return them."""
    items = iter(flat)
    return dict(zip(items, items, strict=False))
