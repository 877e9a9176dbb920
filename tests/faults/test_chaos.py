"""Short runs of benchmarks/chaos.py."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

CHAOS = Path(__file__).parents[2] / "benchmarks" / "chaos.py"


def chaos(options):
    command = [sys.executable, CHAOS, "--replicas=1", "--longest=1.5", *options.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            report = json.loads(process.communicate()[0])
        finally:
            process.terminate()  # on a timeout: a kill would leave its processes behind
    return process.returncode, report


@pytest.mark.slow
def test_one_fault_of_each_kind_loses_and_doubles_nothing():
    status, report = chaos("--messages 1000 --faults 13")
    assert (status, set(report["breaches"].values())) == (0, {0}), report
    assert (report["shipped"], report["rejected"], len(report["faults"])) == (998, 2, 13)
    assert (report["runs"], report["cancelled"]) == (40, 5)
    assert min(report["suspended"], report["recovered"], report["retried"], report["trimmed"]) > 0


@pytest.mark.slow
def test_without_the_fence_a_frozen_worker_doubles_messages_and_the_run_fails():
    status, report = chaos("--messages 600 --faults 3 --kinds freeze_worker --without-fence")
    assert status == 1
    assert report["breaches"]["duplicated"] > 0, report
