"""Real brokers on loopback, behind one interface, so that one suite runs on them all.

A channel is a queue, a topic or a path. Each broker is driven through its client library, never
through chalkbus. Kafka is librdkafka's mock cluster, which has no TLS and no logins.
"""

import asyncio
import ctypes
import json
import os
import queue
import shutil
import signal
import socket
import ssl
import subprocess
import threading
from collections import defaultdict
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import aiormq
import confluent_kafka
import pytest
import trustme
from paho.mqtt import client as paho
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import basic_auth, serve

from tests.support.ports import unused_port
from tests.support.waiting import until, wait_until

USER, PASSWORD = "ada", "correct-horse-1"


def _program(name, *folders):
    path = os.pathsep.join([*folders, os.environ["PATH"]])
    return shutil.which(name, path=path) or pytest.skip(f"needs {name}")


def _listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


class Broker:
    scheme: str
    has_acks = has_tls = True

    def __init__(self, folder):
        self.folder = folder
        self.port, self.tls_port = unused_port(), unused_port()
        self.ca_file, self.certificate = folder / "ca.pem", folder / "server.pem"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        issued = authority.issue_cert("127.0.0.1")
        issued.private_key_and_cert_chain_pem.write_to_path(self.certificate)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def endpoint(self, password=PASSWORD, tls=False):
        scheme, port = (f"{self.scheme}s", self.tls_port) if tls else (self.scheme, self.port)
        return f"{scheme}://{USER}:{password}@127.0.0.1:{port}"

    def source(self, channel, **address):
        """The keys of a source that reads the channel."""
        return {"protocol": self.protocol, "endpoint": self.endpoint(**address), "from": channel}

    def tool(self, channel, **address):
        return {"protocol": self.protocol, "endpoint": self.endpoint(**address), "to": channel}

    async def create(self, channel):
        pass


class _Process(Broker):
    process = None

    def _spawn(self, *command, **options):
        with (self.folder / "output").open("a") as log:
            options |= {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(command, cwd=self.folder, start_new_session=True, **options)

    def _wait_until_listening(self):
        def listens():
            assert self.process.poll() is None, (self.folder / "output").read_text()
            return _listens(self.port) and _listens(self.tls_port)

        wait_until(listens, 170)

    def kill(self):
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None
            wait_until(lambda: not _listens(self.port))


class RabbitMq(_Process):
    """With an epmd of its own, so that it meets no other node and leaves no daemon behind."""

    protocol = scheme = "amqp"
    epmd = None

    def start(self):
        # /usr/sbin holds a wrapper that insists on the system's account and folders.
        program = _program("rabbitmq-server", "/usr/lib/rabbitmq/bin")
        if not self.epmd:
            self.epmd_port, self.distribution_port = unused_port(), unused_port()
            listen = ["-address", "127.0.0.1", "-port", str(self.epmd_port)]
            self.epmd = self._spawn(_program("epmd"), *listen)
            wait_until(lambda: _listens(self.epmd_port))
        (self.folder / "plugins").write_text("[].")
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\n"
            f"listeners.ssl.1 = 127.0.0.1:{self.tls_port}\n"
            f"ssl_options.certfile = {self.certificate}\nssl_options.keyfile = {self.certificate}\n"
            f"default_user = {USER}\ndefault_pass = {PASSWORD}\n"
        )
        loopback = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": self.folder,
            "LANG": "C.UTF-8",
            "ERL_EPMD_PORT": self.epmd_port,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_AFLAGS": f"{loopback} +sbwt none +sbwtdcpu none +sbwtdio none",
            "RABBITMQ_NODENAME": "rabbit@localhost",
            "RABBITMQ_DIST_PORT": self.distribution_port,
            "RABBITMQ_CONF_ENV_FILE": self.folder / "absent",
            "RABBITMQ_CONFIG_FILE": self.folder / "rabbitmq.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.folder / "plugins",
            "RABBITMQ_MNESIA_BASE": self.folder / "data",
            "RABBITMQ_LOG_BASE": self.folder / "logs",
        }
        self.process = self._spawn(program, env={k: str(v) for k, v in environment.items()})
        self._wait_until_listening()

    def __exit__(self, *_):
        self.kill()
        if self.epmd:
            self.epmd.kill()
            self.epmd.wait()

    @asynccontextmanager
    async def channel(self):
        async with aiormq.connect(self.endpoint()) as connection:
            yield await connection.channel()

    async def create(self, channel, **arguments):
        async with self.channel() as link:
            await link.queue_declare(channel, durable=True, arguments=arguments)

    async def send(self, channel, events):
        async with self.channel() as link:

            def publish(id, body):
                properties = aiormq.spec.Basic.Properties(message_id=id, delivery_mode=2)
                return link.basic_publish(body, routing_key=channel, properties=properties)

            for start in range(0, len(events), 500):
                await asyncio.gather(*(publish(*one) for one in events[start : start + 500]))

    async def waiting(self, channel):
        async with self.channel() as link:
            return (await link.queue_declare(channel, passive=True)).message_count

    async def receive(self, channel, count):
        found = []
        async with self.channel() as link:
            await link.basic_consume(channel, found.append, no_ack=True)
            await until(lambda: len(found) >= count)
        return [(one.header.properties.message_id, json.loads(one.body)) for one in found]


class Mosquitto(_Process):
    protocol = scheme = "mqtt"

    def start(self):
        program, logins = _program("mosquitto", "/usr/sbin"), self.folder / "logins"
        subprocess.run(
            [_program("mosquitto_passwd"), "-c", "-b", logins, USER, PASSWORD], check=True
        )
        (self.folder / "rules").write_text(f"user {USER}\ntopic readwrite #\ntopic deny closed/#\n")
        (self.folder / "mosquitto.conf").write_text(
            # As root it would change to an account that cannot read this folder.
            f"user root\npassword_file {logins}\nacl_file rules\nmax_queued_messages 0\n"
            f"set_tcp_nodelay true\nlistener {self.port} 127.0.0.1\n"
            f"listener {self.tls_port} 127.0.0.1\n"
            f"certfile {self.certificate}\nkeyfile {self.certificate}\n"
        )
        self.process = self._spawn(program, "-c", "mosquitto.conf")
        self._wait_until_listening()

    @contextmanager
    def client(self, name="", on_message=None):
        client = paho.Client(paho.CallbackAPIVersion.VERSION2, name, protocol=paho.MQTTv5)
        client.username_pw_set(USER, PASSWORD)
        client.on_message, session = on_message, Properties(PacketTypes.CONNECT)
        session.SessionExpiryInterval = 3600 if name else 0
        session.ReceiveMaximum = 1000
        client.connect("127.0.0.1", self.port, clean_start=not name, properties=session)
        client.loop_start()
        try:
            wait_until(client.is_connected)
            yield client
        finally:
            client.disconnect()
            client.loop_stop()

    async def create(self, channel, reader="reader"):
        """A session that keeps the channel's messages for `receive`."""
        with self.client(f"{reader}.{channel}") as client:
            subscribed = threading.Event()
            client.on_subscribe = lambda *_: subscribed.set()
            client.subscribe(channel, 1)
            await until(subscribed.is_set)

    async def send(self, channel, events, **options):
        with self.client() as client:
            for id, body in events:
                properties = Properties(PacketTypes.PUBLISH)
                if id:
                    properties.UserProperty = ("message-id", id)
                last = client.publish(channel, body, 1, properties=properties, **options)
            await until(last.is_published)

    async def receive(self, channel, count):
        found = []
        with self.client(f"reader.{channel}", lambda _c, _u, message: found.append(message)):
            await until(lambda: len(found) >= count)
        return [(one.properties.UserProperty[0][1], json.loads(one.payload)) for one in found]


class MockKafka(Broker):
    protocol = scheme = "kafka"
    has_tls = False
    # The mock waits out most of a session at each rebalance.
    QUICK = {"session.timeout.ms": 2000, "heartbeat.interval.ms": 300, "fetch.wait.max.ms": 20}
    cluster = None

    def _call(self, name, *arguments, returns=ctypes.c_void_p):
        """A function of rdkafka_mock.h, which the Python client does not wrap."""
        function = getattr(ctypes.CDLL(confluent_kafka.cimpl.__file__), f"rd_kafka_{name}")
        function.restype = returns
        result = function(*arguments)
        return ctypes.c_void_p(result) if returns is ctypes.c_void_p else result

    def start(self):
        if self.cluster:
            self._call("mock_broker_set_up", self.cluster, 1)
            return
        self.owner = self._call("new", 0, None, ctypes.create_string_buffer(256), 256)
        self.cluster = self._call("mock_cluster_new", self.owner, 1)
        self._call("mock_group_initial_rebalance_delay_ms", self.cluster, 0)
        address = self._call("mock_cluster_bootstraps", self.cluster, returns=ctypes.c_char_p)
        self.port = int(address.removeprefix(b"127.0.0.1:"))
        config = {"bootstrap.servers": self.endpoint(), "reconnect.backoff.max.ms": 100}
        self.producer = confluent_kafka.Producer(config | {"log_level": 0})

    def kill(self):
        self._call("mock_broker_set_down", self.cluster, 1)
        wait_until(lambda: not _listens(self.port))

    def __exit__(self, *_):
        self.producer = None
        if self.cluster:
            self._call("mock_cluster_destroy", self.cluster)
            self._call("destroy", self.owner)

    def endpoint(self):
        return f"127.0.0.1:{self.port}"

    def source(self, channel):
        return super().source(channel) | {"config": self.QUICK}

    async def create(self, channel):
        self.producer.list_topics(channel, timeout=30)

    async def send(self, channel, events, key="one partition"):
        for id, body in events:
            self.producer.produce(channel, body, key, headers={"message-id": id or ""})
        assert await asyncio.to_thread(self.producer.flush, 30) == 0

    @contextmanager
    def consumer(self, channel):
        config = {"bootstrap.servers": self.endpoint(), "group.id": "reader", "log_level": 0}
        consumer = confluent_kafka.Consumer(config | self.QUICK)
        try:
            partitions = self.producer.list_topics(channel, timeout=30).topics[channel].partitions
            consumer.assign([confluent_kafka.TopicPartition(channel, n, 0) for n in partitions])
            yield consumer
        finally:
            consumer.close()

    async def receive(self, channel, count):
        found = []
        with self.consumer(channel) as consumer:
            await until(lambda: found.extend(consumer.consume(500, 0)) or len(found) >= count)
        return [(one.headers()[0][1].decode(), json.loads(one.value())) for one in found]


class WebSocketServer(Broker):
    """Sends a path's events to whoever connects. `answers[path]` gives a message's replies."""

    protocol, scheme = "websocket", "ws"
    has_acks = False

    def __init__(self, folder):
        super().__init__(folder)
        self.outgoing, self.incoming = defaultdict(queue.SimpleQueue), defaultdict(list)
        self.answers, self.requests = {}, {}
        self._sockets, self._running = set(), ExitStack()

    def start(self):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(self.certificate)
        login = basic_auth(credentials=(USER, PASSWORD))
        for port, tls in ((self.port, None), (self.tls_port, context)):
            server = serve(self._serve, "127.0.0.1", port, ssl=tls, process_request=login)
            thread = threading.Thread(target=server.serve_forever, daemon=True)
            thread.start()
            self._running.callback(thread.join)
            self._running.callback(server.shutdown)

    def kill(self):
        for one in list(self._sockets):
            with suppress(OSError):
                one.socket.shutdown(socket.SHUT_RDWR)
        self._running.close()

    def _serve(self, connection):
        channel = connection.request.path[1:]
        self.requests[channel] = connection.request
        self._sockets.add(connection)
        with suppress(ConnectionClosed):
            while True:
                with suppress(TimeoutError):
                    self.incoming[channel].append(message := connection.recv(0.02))
                    for answer in self.answers.get(channel, lambda *_: ())(message, connection):
                        connection.send(answer)
                with suppress(queue.Empty):
                    while True:
                        connection.send(self.outgoing[channel].get_nowait())
        self._sockets.discard(connection)

    def source(self, channel, **address):
        return {"protocol": self.protocol, "endpoint": f"{self.endpoint(**address)}/{channel}"}

    tool = source

    async def send(self, channel, events):
        for _, body in events:
            self.outgoing[channel].put(body)

    async def receive(self, channel, count):
        await until(lambda: len(self.incoming[channel]) >= count)
        return [(None, json.loads(one)) for one in self.incoming[channel]]


BROKERS = {one.protocol: one for one in (RabbitMq, MockKafka, Mosquitto, WebSocketServer)}


def listening_addresses(*ports):
    """The addresses on which this machine listens on these ports, as /proc writes them."""
    tables = [path for path in map(Path, ("/proc/net/tcp", "/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for path in tables for line in path.read_text().splitlines()[1:]]
    bound = [row[1].split(":") for row in rows if row[3] == "0A"]
    return {address for address, port in bound if int(port, 16) in ports}
