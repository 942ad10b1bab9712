"""Fits that are too large are refused early, and any fit can be interrupted."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import support

import spark_uplift
from spark_uplift import InputError
from spark_uplift.trees import grower, growth, subtrees

DEEP = {"max_depth": 64, "min_samples_leaf": 2, "min_samples_arm": 1, "adjust": False}
PREAMBLE = f"""
import resource, signal, sys, time
import simulations, support
from spark_uplift import InputError

DEEP = {DEEP}
signal.signal(signal.SIGINT, signal.default_int_handler)
"""


def started(program):
    paths = os.pathsep.join(
        str(Path(module.__file__).parents[up]) for module, up in ((support, 0), (spark_uplift, 1))
    )
    environment = os.environ | {"PYTHONPATH": paths}
    return subprocess.Popen(
        [sys.executable, "-uc", PREAMBLE + program], env=environment, stdout=subprocess.PIPE, text=True
    )


def limit_nodes(monkeypatch, most):
    for module in (grower, growth, subtrees):
        monkeypatch.setattr(module, "MAX_NODES", most)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_huge_forest_is_refused_in_seconds_and_in_little_memory():
    program = """
support.forest(simulations.smooth(1000, 0), num_trees=2, **DEEP)  # Any compiling is not timed.
frame, start = simulations.smooth(100_000, 0), time.process_time()
resource.setrlimit(resource.RLIMIT_CPU, (int(start) + 30,) * 2)
try:
    support.forest(frame, num_trees=10_000, **DEEP)
except InputError as error:
    peak = next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line)
    print(error, time.process_time() - start, peak, sep="|")
"""
    message, seconds, kilobytes = started(program).communicate()[0].split("|")
    assert "would have about 1" in message and "limit of 20,000,000 nodes. Raise min_samples_leaf" in message
    assert float(seconds) < 15 and int(kilobytes) < 1 << 20


@pytest.mark.parametrize("scattered", [False, True])
@pytest.mark.parametrize("n_trees", [4, 32, 200])
def test_the_limit_on_nodes_is_exact(monkeypatch, n_trees, scattered):
    frame, options = support.mixed(1500), DEEP | {"num_trees": n_trees, "scattered": scattered}
    expected = support.forest(frame, **options).leaves
    limit_nodes(monkeypatch, len(expected.trees.nodes))
    assert (support.forest(frame, **options).leaves.values == expected.values).all()
    limit_nodes(monkeypatch, len(expected.trees.nodes) - 1)
    with pytest.raises(InputError, match="has passed the limit"):
        support.forest(frame, **options)


def test_too_few_trees_for_a_forecast_are_stopped_near_the_limit(monkeypatch):
    grown, run = [], subtrees._GatherJob.run
    monkeypatch.setattr(
        subtrees._GatherJob, "run", lambda *given: grown.extend(found := run(*given)) or found
    )
    limit_nodes(monkeypatch, 2000)
    with pytest.raises(InputError, match="has passed the limit"):
        support.forest(support.mixed(4000), num_trees=30, scattered=True, **DEEP)
    assert 0 < sum(branches.n_nodes for _, branches in grown) <= 2 * 2000


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize(
    ("fit", "number"),
    [
        (
            "support.forest(frame, num_trees=3000, max_depth=64, min_samples_leaf=20, adjust=False)",
            signal.SIGINT,
        ),
        ("support.boosting(frame, num_trees=3000, learning_rate=0.001, adjust=False)", signal.SIGTERM),
    ],
    ids=["forest", "boosting"],
)
def test_an_interrupt_ends_a_fit_at_once(fit, number):
    """SIGTERM is handled as the command line handles it, so that the threads must be waited for."""
    program = f"""
signal.signal(signal.SIGTERM, signal.default_int_handler)
frame = simulations.smooth(2000, 0)
{fit.replace("3000", "4")}
frame = simulations.smooth(100_000, 0)
print("fitting")
try:
    while True:
        {fit}
except KeyboardInterrupt:
    sys.exit(3)
"""
    with started(program) as process:
        try:
            assert process.stdout.readline() == "fitting\n"
            time.sleep(2)
            process.send_signal(number)
            assert process.wait(2) == 3
        finally:
            process.kill()
