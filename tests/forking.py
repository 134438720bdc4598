"""Has Popen start Python commands as forks of fork_server.py, which saves each of them seconds of imports."""

import ctypes
import inspect
import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

MESSAGE_BYTES = 1 << 17
PADDING = " " * (1 << 14)  # room in the server's arguments and environment, which each fork overwrites with its own
PR_SET_CHILD_SUBREAPER = 36

_execute_child = subprocess.Popen._execute_child


class ForkServer:
    """The client's end of a server, which must be a descendant of this process."""

    def __init__(self, channel, process=None):
        self._channel, self._process = channel, process

    @staticmethod
    def channels():
        return socket.socketpair(type=socket.SOCK_SEQPACKET)

    @classmethod
    def start(cls, environment):
        """What libraries read from the environment as they are imported, they read from this one for all forks."""
        ours, theirs = cls.channels()
        with theirs:
            command = [sys.executable, "-P", "-m", "tests.fork_server", str(theirs.fileno()), PADDING]
            environment = environment | {"SPD_TEST_PADDING": PADDING}
            process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        return cls(ours, process)

    def stop(self):
        self._channel.close()
        self._process.wait()

    def replace_popen(self):
        """Returns a patch under which Popen asks this server for each command that starts with this Python."""

        def execute_child(popen, *arguments):
            given = inspect.signature(_execute_child).bind(popen, *arguments).arguments
            if given["shell"] or given["pass_fds"] or given["args"][0] != sys.executable:
                return _execute_child(popen, *arguments)
            assert not given["preexec_fn"], "a fork cannot run it"
            request = {
                "command": [os.fspath(each) for each in given["args"]],
                "folder": str(Path(given["cwd"] or ".").resolve()),
                "environment": dict(os.environ if given["env"] is None else given["env"]),
                "new_session": given["start_new_session"],
            }
            streams = [given["p2cread"], given["c2pwrite"], given["errwrite"]]  # -1 means that it is inherited
            popen.pid = self._fork(request, [number if each < 0 else each for number, each in enumerate(streams)])
            popen._child_created = True
            ends = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
            return popen._close_pipe_fds(*(given[name] for name in ends))

        return patch.object(subprocess.Popen, "_execute_child", execute_child)

    def _fork(self, request, streams):
        with _adopting_orphans():
            socket.send_fds(self._channel, [json.dumps(request).encode()], streams)
            process_id = self._channel.recv(32)
        assert process_id, "the fork server failed: see its stderr"
        return int(process_id)


@contextmanager
def _adopting_orphans():
    """A descendant that loses its parent meanwhile becomes this process's child, which it can wait for."""

    def set_subreaper(value):
        assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (value, 0, 0, 0))) == 0

    set_subreaper(1)
    try:
        yield
    finally:
        set_subreaper(0)
