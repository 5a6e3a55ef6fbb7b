"""Starts real processes, which meet on the loopback interface."""

import os
import socket
import subprocess
import sys
import textwrap
import time

from support import ROOT

PROLOGUE = """
import json, os, signal, sys
import numpy as np
import xtensor as xt
from xtensor import distributed
distributed.initialize(timeout=int(os.environ["TIMEOUT"]))
index = distributed.process_index()
mesh = xt.Mesh({"data": -1})
"""


class Launcher:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.processes = []

    def start(self, index, script="", count=2, timeout=60, first="", **variables):
        """Starts a process as torchrun would."""
        ours = ("XT_", "XLA_", "TORCHELASTIC_")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        settings = {"XT_DEVICE": "cpu", "XT_CACHE_DIR": os.environ["XT_CACHE_DIR"], "TIMEOUT": timeout}
        settings |= {"RANK": index, "WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.port}
        settings |= {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]), **variables}
        process = subprocess.Popen(
            [sys.executable, "-c", textwrap.dedent(first) + PROLOGUE + textwrap.dedent(script)],
            env=environment | {name: str(value) for name, value in settings.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.processes.append(process)
        return process

    def run(self, script, **options):
        return [finish(process) for process in [self.start(index, script, **options) for index in range(2)]]

    def connect(self):
        for _ in range(600):
            try:
                return socket.create_connection(("127.0.0.1", self.port))
            except ConnectionRefusedError:
                time.sleep(0.1)
        raise AssertionError("the coordinator never listened")


def finish(process):
    output = process.communicate(timeout=180)[0]
    return process.returncode, output
