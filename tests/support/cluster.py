"""Clean and prepare on a Ray cluster of two nodes, and kill one midway through each: INPUT TOKENIZER FOLDER.

Ray looks for a cloud's metadata and listens on every interface, so this needs a namespace with loopback alone.
"""

import contextlib
import fcntl
import os
import secrets
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

SET_FLAGS, UP_AND_RUNNING = 0x8914, 0x41
HEAD = "127.0.0.1:6379"


@contextlib.contextmanager
def node(*flags):
    command = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=1", *flags]
    command += ["--node-ip-address=127.0.0.1", "--object-store-memory=100000000", "--disable-usage-stats"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert any("Ray runtime started" in line for line in process.stdout)
        try:
            yield process
        finally:
            kill(process)


def kill(process):
    """With all that it started. Ray gives each worker a process group of its own, but not a session."""
    for number in (int(path.name) for path in Path("/proc").glob("[0-9]*")):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(number) == process.pid:
                os.kill(number, signal.SIGKILL)


def answers_kuberays_probe():
    """Return True if the node's agent, which only ray[default] has, reports its health within a minute."""
    for _ in range(120):
        with contextlib.suppress(OSError), urllib.request.urlopen("http://127.0.0.1:52365/api/healthz", timeout=5):
            return True
        time.sleep(0.5)
    return False


def run_losing_a_node(arguments, parts):
    with node(f"--address={HEAD}") as second:
        command = [sys.executable, "-m", "jbert", *arguments, f"--cluster={HEAD}"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as driver:
            while len(list(parts.glob("*.json"))) < 4:
                assert driver.poll() is None, driver.stderr.read()
                time.sleep(0.01)
            kill(second)
            print(f"Killed a node after {len(list(parts.glob('*.json')))} shards.")
            said = driver.stderr.read()
            assert driver.wait() == 0, said
            assert "2 core(s) of 2 machine(s)" in said, said


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH14x", b"lo", UP_AND_RUNNING))
    source, tokenizer, folder = sys.argv[1:]
    # By default a silent node is given up after half a minute.
    os.environ.update(RAY_health_check_period_ms="300", RAY_health_check_initial_delay_ms="0", PYTHONUNBUFFERED="1")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    with tempfile.TemporaryDirectory() as scratch, node("--head", "--include-dashboard=false", f"--temp-dir={scratch}"):
        assert answers_kuberays_probe()
        run_losing_a_node(["clean", f"--input={source}", f"--output={folder}/clean"], Path(folder, "clean", ".parts"))
        arguments = ["prepare", f"--input={folder}/clean", f"--tokenizer={tokenizer}", f"--output={folder}/store"]
        run_losing_a_node(arguments, Path(folder, "store", "parts"))
