"""Upgrades under load: the first release alone, then beside this one, then this one alone.

    python benchmarks/upgrade.py [--messages 30000] [--old REF]

While both run, workers of each are killed, and the durable flow starts. The new code also renames
an agent, and at the end an old worker comes back under the old name. It needs the git history,
and exits 1 if a guarantee was broken.
"""

import argparse
import asyncio
import inspect
import json
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.faults import flow
from benchmarks.faults.load import ORDER_STAGES, RUN_STAGES, Load, write_flows
from benchmarks.faults.servers import LEASE, SLOWEST, Part, all_ready
from benchmarks.faults.verdict import PATIENCE, drain, verify
from chalkbus import Bus
from chalkbus.api.bus import state_of
from tests.support.leaks import lasting_keys
from tests.support.projects import Project
from tests.support.servers import RedisServer
from tests.support.waiting import until

ROOT = Path(__file__).resolve().parents[1]
FIRST_RELEASE = "104251d"
# Each release signs its work, so that the report shows that both did some.
SIGNED = 'ctx.board.incr("commits:number")\n    ctx.board.incr("by:{}")'


def source(release, *, renamed=False):
    text = inspect.getsource(flow)
    text = text.replace('ctx.board.incr("commits:number")', SIGNED.format(release))
    return text.replace("[Packed])", '[Packed], name="packer", was="pack")') if renamed else text


def check_out(ref, folder):
    folder.mkdir()
    archive = subprocess.run(
        ["git", "archive", ref, "bus"], cwd=ROOT, stdout=subprocess.PIPE, check=True
    )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "bus"


async def wait_for_sweep(link):
    """Old workers finish a retried message but leave its index entry, which a supervisor drops."""

    async def swept():
        return "tracked" not in await lasting_keys(link)

    await drain(link)
    with suppress(AssertionError):  # the verdict then counts the leak
        await until(swept, timeout=PATIENCE)


async def run(folder, options):
    with ExitStack() as stack:
        server = stack.enter_context(RedisServer(folder / "redis", "--appendfsync", "no"))
        stack.enter_context(redirect_stdout(None))  # a project prints its logs as it ends
        old, new = (
            stack.enter_context(Project(folder / name, lease=LEASE, max_finished=100))
            for name in ("old", "new")
        )
        old.variables["PYTHONPATH"] = check_out(options.old, folder / "release")
        old.write("agents/flow.py", source("old"))
        write_flows(new)
        new.write("agents/flow.py", source("new", renamed=True))
        stages = [["number"], ["packer"], ["ship", "watch"], *RUN_STAGES, []]
        shares = [range(*(options.messages * i // 4 for i in (k, k + 1))) for k in range(4)]

        async with Bus.connect(server.url, project=folder) as bus:
            load, handled = Load(bus), []

            async def phase(numbers, change, *, invoices=True):
                await asyncio.gather(load.publish(numbers, invoices=invoices), change)

                async def numbered():
                    return await bus.board.get("commits:number", 0) >= numbers.stop

                await until(numbered, timeout=SLOWEST)
                counts = {name: await bus.board.get(f"by:{name}", 0) for name in ("old", "new")}
                handled.append(Counter(counts) - sum(handled, Counter()))

            async def start_new():
                new_parts.extend(Part(new, server, agents) for agents in stages)
                await all_ready(new_parts)

            async def kill_some():
                for part in (old_parts[0], new_parts[0], old_parts[2], new_parts[3]):
                    await asyncio.sleep(0.3)
                    part.process.kill()
                    part.start()
                await all_ready(old_parts + new_parts)

            async def stop_old():
                for part in old_parts:
                    await part.stop()

            async def bring_one_back():
                await all_ready([part := Part(old, server, ["pack"])])
                await load.publish(shares[3][-100:])
                await part.stop()

            old_parts, new_parts = [Part(old, server, one) for one in [*ORDER_STAGES, []]], []
            await all_ready(old_parts)
            await phase(shares[0], start_new(), invoices=False)
            await phase(shares[1], kill_some())
            await phase(shares[2], stop_old())
            await phase(shares[3][:-100], asyncio.sleep(0))
            await bring_one_back()
            await wait_for_sweep(state_of(bus).connection.link)
            seen, breaches = await verify(bus, options.messages, load, new.root / "ledger")
        return {"messages": options.messages, "handled": handled, **seen, "breaches": breaches}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--messages", type=int, default=30_000)
    parser.add_argument("--old", default=FIRST_RELEASE, help="the commit to upgrade from")
    parser.add_argument("--keep", type=Path, help="a new folder for the logs and the data")
    options = parser.parse_args()
    if options.messages < 400:
        parser.error("--messages is at least 400")
    if options.keep and options.keep.exists():
        parser.error(f"--keep: {options.keep} exists")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it ends what it started
    with tempfile.TemporaryDirectory(prefix="upgrade-") as folder:
        report = asyncio.run(run(Path(options.keep or folder).resolve(), options))
    print(json.dumps(report, indent=2))
    return int(any(report["breaches"].values()))


if __name__ == "__main__":
    sys.exit(main())
