"""Runs the product as real processes on loopback, each with a hard time limit."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
SPD = [sys.executable, str(ROOT / "launch.py")]
LIMIT = 150
PYTHONPATH = f"{ROOT}:{ROOT}/tests/startup"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def torchrun(ranks, *flags, script=ROOT / "launch.py", port=None):
    address = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *address, *flags, script]


class Run:
    """A command and all that it starts, which are known by a mark in their environment."""

    def __init__(self, *command, cwd=None, **environment):
        self._mark = os.urandom(8).hex()
        own = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": PYTHONPATH, "CUDA_VISIBLE_DEVICES": "", "SPD_TEST": self._mark}
        self._files = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)), cwd=cwd, env=os.environ | own | environment,
            stdin=subprocess.DEVNULL, stdout=self._files[0], stderr=self._files[1],
        )  # fmt: skip

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.alive():
            process.kill()
        self.process.wait()

    def alive(self):
        return [
            process
            for process in psutil.process_iter(["environ", "status"])
            if (process.info["environ"] or {}).get("SPD_TEST") == self._mark and process.info["status"] != "zombie"
        ]

    def rank(self, rank):
        """A rank of torchrun's, or one that spd started."""
        for process in self.alive():
            command = process.cmdline()
            if process.info["environ"].get("RANK") == str(rank) or ("-c" in command and command[-1] == str(rank)):
                return process
        raise LookupError(rank)

    def until(self, condition, limit=LIMIT):
        deadline = time.monotonic() + limit
        while not condition():
            assert time.monotonic() < deadline, self.stderr
            time.sleep(0.05)

    def finish(self, limit=LIMIT):
        """The exit code, once no process is left."""
        self.until(lambda: self.process.poll() is not None and not self.alive(), limit)
        return self.process.returncode

    def _read(self, index):
        return os.pread(self._files[index].fileno(), 1 << 24, 0).decode()

    @property
    def stdout(self):
        return self._read(0)

    @property
    def stderr(self):
        return self._read(1)


def run(*command, **options):
    with Run(*command, **options) as started:
        started.code = started.finish()
    return started


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0
