"""Redis as it is deployed past one process: a cluster, a primary under sentinels, TLS with ACLs."""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import trustme

from tests.support.ports import unused_port
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until

SLOTS = 16384
# All that the bus's user needs. docs/reference/guarantees.md gives the same list.
ACL = (
    "+eval +evalsha +time +type +exists +del +unlink +expire +pexpire +persist +pttl "
    "+@string +@hash +@list +@set +@sortedset +@stream -@dangerous"
)
CLUSTER_ACL = "+cluster|slots +command +asking"


def cluster_node(folder, *extra):
    options = [*extra, "--cluster-enabled", "yes", "--cluster-port", str(unused_port())]
    # A loaded machine must not look like a failed node.
    options += ["--cluster-node-timeout", "60000", "--repl-diskless-sync-delay", "0"]
    return RedisServer(folder, *options)


def meet(node, other):
    bus = other.client.config_get("cluster-port")["cluster-port"]
    node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", other.port, bus)


@contextmanager
def cluster(folder):
    """Three primaries that share the slots evenly."""
    with ExitStack() as stack:
        nodes = [stack.enter_context(cluster_node(folder / str(index))) for index in range(3)]
        for index, node in enumerate(nodes):
            send = node.client.execute_command
            send("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            send("CLUSTER", "ADDSLOTSRANGE", index * SLOTS // 3, (index + 1) * SLOTS // 3 - 1)
        for index, node in enumerate(nodes):
            meet(node, nodes[index - 1])
        wait_until(
            lambda: all(one.client.cluster("INFO")["cluster_state"] == "ok" for one in nodes)
        )
        yield nodes


def cluster_url(nodes):
    return "redis+cluster://" + ",".join(f"127.0.0.1:{node.port}" for node in nodes)


def wait_for_streaming(primary, replica):
    """A new replica calls its link "up" as much as a second before the primary sends it writes."""
    wait_until(lambda: replica.client.info()["master_link_status"] == "up")
    primary.client.publish("probe", "")  # is replicated, and leaves no key
    wait_for_replica(primary, replica)


def wait_for_replica(primary, replica):
    """Until it has all that the primary has written so far."""
    offset = primary.client.info()["master_repl_offset"]
    wait_until(lambda: replica.client.info()["slave_repl_offset"] >= offset)


class Watched(NamedTuple):
    primary: RedisServer
    replica: RedisServer
    sentinel: RedisServer

    @property
    def url(self):
        return f"redis+sentinel://127.0.0.1:{self.sentinel.port}/bus"


@contextmanager
def watched(folder):
    """A primary and its replica under one sentinel, which fails over once told to be impatient."""
    with ExitStack() as stack:
        options = ["--repl-diskless-sync-delay", "0"]
        primary = stack.enter_context(RedisServer(folder / "primary", *options))
        options += ["--replicaof", "127.0.0.1", str(primary.port)]
        replica = stack.enter_context(RedisServer(folder / "replica", *options))
        wait_for_streaming(primary, replica)
        config = f"sentinel monitor bus 127.0.0.1 {primary.port} 1\n"
        sentinel = stack.enter_context(RedisServer(folder / "sentinel", sentinel=config))

        def replica_is_known():
            found = sentinel.client.sentinel_slaves("bus")
            return found and found[0]["master-link-status"] == "ok"

        wait_until(replica_is_known)
        yield Watched(primary, replica, sentinel)


def tls_options(folder, port):
    """For a server to speak TLS on this port, under the authority in `folder`/ca.pem."""
    if not (folder / "ca.pem").exists():
        folder.mkdir(parents=True, exist_ok=True)
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        own = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        own.write_to_path(folder / "own.pem")
    files = {"cert": "own.pem", "key": "own.pem", "ca-cert": "ca.pem"}
    options = ["--tls-port", str(port), "--tls-auth-clients", "no"]
    for kind, name in files.items():
        options += [f"--tls-{kind}-file", str(folder / name)]
    return options


@contextmanager
def secured(folder, keys):
    """The URL of a server that speaks TLS, for a user with the least rights, on these keys."""
    port = unused_port()
    with RedisServer(folder, *tls_options(folder, port)) as server:
        # KEYS and TTL are for the check on leaked keys, not for the bus.
        rules = ["on", ">p@ss word", f"~{keys}", *ACL.split(), "+keys", "+ttl"]
        server.client.execute_command("ACL", "SETUSER", "bus", *rules)
        server.client.execute_command("ACL", "SETUSER", "default", "resetkeys")
        yield f"rediss://bus:p%40ss%20word@127.0.0.1:{port}?ssl_ca_certs={folder / 'ca.pem'}"
