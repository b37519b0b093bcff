import json
import os
import select
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow


def start(*args, **environment):
    command = [sys.executable, Path(__file__).with_name("replicas.py"), *args]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env={**os.environ, **environment}, **pipes)


def results(*processes):
    """The line that each process prints."""
    try:
        assert all(select.select([p.stdout], [], [], 240)[0] for p in processes), "timed out"
        return [json.loads(process.stdout.readline()) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def test_fit_on_two_devices_finds_the_ranges_of_one():
    (by_scheme,) = results(start())
    for alone, first, second in by_scheme.values():
        assert first == second
        np.testing.assert_allclose(first, alone, rtol=1e-3)


def test_two_workers_find_the_ranges_of_one_and_send_nothing_once_frozen():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": n}} for n in range(2)]
    first, second = results(*(start(str(n), TF_CONFIG=json.dumps(configs[n])) for n in range(2)))
    assert first == second
    alone, shared, frozen = first
    np.testing.assert_allclose(shared, alone, rtol=1e-6)
    assert frozen == shared
