"""A checkpoint's stop, against Firecracker's own `Full` snapshot of a guest in the same state.

That snapshot is asked for behind the node's back, and clears the log of dirty pages on which the
node's checkpoints rest. So it gets a guest of its own, which is never saved afterwards.
"""

import json
import re
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path
from urllib.request import urlopen

from . import client
from .fleet import Fleet, Node, metrics_address
from .guest import Guest, hypervisors
from .processes import Failure, module, run, say, timed
from .rig import scratch
from .rows import Figure, Row

DIRTY_MIB = 16
IN_JAIL = "/full"
PATIENCE_SECONDS = 1800
METHOD = "the baseline is timed by its three API calls and not from outside, which favours it"


def measure(fleet: Fleet) -> list[Row]:
    [row] = client.measure(fleet, "checkpoint")
    if not row.measure:
        return [row]
    try:
        with fleet.node("a") as node:
            if runs_firecracker("a"):
                row = with_baseline(row, baseline(node))
    except (Failure, OSError) as error:
        row = replace(row, note=f"failed to take a `Full` snapshot: {error}; {row.note}")
    return [row]


def runs_firecracker(node: str) -> bool:
    with urlopen(f"http://{metrics_address(node)}/metrics") as metrics:
        return b'hypervisor="firecracker"' in metrics.read()


def with_baseline(row: Row, theirs: Figure) -> Row:
    """`thawbox bench` has noted that there is none."""
    notes = [note for note in (row.note or "").split("; ") if note and "its baseline" not in note]
    return replace(row, baseline=theirs, note="; ".join([*notes, METHOD]))


def baseline(node: Node) -> Figure:
    options = node.rig.options
    guest = Guest.create(node, resources={"memory_mib": options.guest_mib})
    try:
        guest.hold(options.state)
        guest.do("checkpoint")
        [pid] = hypervisors(node, 1)
        lift_memory_limit(pid)
        times = []
        with folder_in_jail(pid) as folder, closing(Api(pid)) as api:
            for sample in range(options.samples + 1):
                say(f"a Full snapshot: {f'sample {sample}' if sample else 'warming up'}")
                guest.run("sh", "-c", f"echo {DIRTY_MIB} >ask && read -r _ <told")
                run("sync", "--file-system", folder)
                times.append(timed(api.take_full_snapshot))
                # A snapshot that overwrote the one before would leave none, were it cut short.
                for file in folder.iterdir():
                    file.unlink()
    finally:
        guest.delete()
    # The first reads each untouched page through the node's FUSE, which a plain Firecracker is spared.
    return Figure(f"Firecracker's Full snapshot of {options.guest_mib} MiB, to a file", times[1:])


def lift_memory_limit(pid: int) -> None:
    """The file's page cache is charged to the VM, whose limit would have it wait for each write."""
    name = own_cgroup(Path(f"/proc/{pid}/cgroup").read_text())
    for file, unlimited in (("memory.max", "max"), ("memory.limit_in_bytes", "-1")):
        for limit in Path("/sys/fs/cgroup").glob(f"**/{name}/{file}"):
            limit.write_text(unlimited)
            return
    raise Failure(f"cannot find the memory limit of the cgroup {name}")


def own_cgroup(memberships: str) -> str:
    """Only one that the node made for the VM alone."""
    if not (found := re.search(r"/(thawbox-vm-[0-9a-f-]+)$", memberships, re.MULTILINE)):
        raise Failure("the hypervisor has no cgroup of its own")
    return found[1]


@contextmanager
def folder_in_jail(pid: int) -> Iterator[Path]:
    """On the node's disk. The jail itself is in memory, and too small."""
    with scratch() as private:
        (folder := private / "full").mkdir()
        # Its parent keeps out all but the VM's user, who enters by the mount.
        folder.chmod(0o777)
        run(*module("bind_folder"), folder, str(pid), IN_JAIL)
        yield folder


class Api(HTTPConnection):
    """A second connection to a Firecracker, beside its node's."""

    def __init__(self, pid: int):
        super().__init__("localhost")
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(PATIENCE_SECONDS)
        self.sock.connect(f"/proc/{pid}/root/api.socket")
        # Otherwise a lost connection would be made anew by TCP.
        self.auto_open = 0

    def take_full_snapshot(self) -> None:
        files = {"snapshot_path": f"{IN_JAIL}/state", "mem_file_path": f"{IN_JAIL}/memory"}
        self.call("PATCH", "/vm", state="Paused")
        self.call("PUT", "/snapshot/create", snapshot_type="Full", **files)
        self.call("PATCH", "/vm", state="Resumed")

    def call(self, method: str, path: str, **request: str) -> None:
        self.request(method, path, json.dumps(request).encode())
        reply = self.getresponse()
        said = reply.read().decode()
        if reply.status != 204:
            raise Failure(f"Firecracker refused {method} {path}: {said}")
