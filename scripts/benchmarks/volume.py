"""fio on a sandbox's disk in the node's mount, against a copy of that disk behind bindfs.

It runs on the host, where a hypervisor would. The sandbox is paused, and does not survive the writes.
"""

import json
from collections import Counter
from pathlib import Path

from . import images
from .fleet import Fleet
from .guest import Guest, hypervisors
from .processes import Failure, run, started
from .rig import scratch
from .rows import MIB, Figure, Row

# A row, fio's pattern, the block, and the share of the region that a sample moves. Reads come first,
# while the pages are still the snapshot's. bindfs takes at most 128 KiB at a time.
JOBS = [
    ("volume_read", "read", 128 << 10, 1),
    ("volume_random_read", "randread", 4 << 10, 8),
    ("volume_write", "write", 128 << 10, 1),
    ("volume_random_write", "randwrite", 4 << 10, 8),
]


def measure(fleet: Fleet) -> list[Row]:
    mib = fleet.rig.options.transfer
    with fleet.node("a") as node, scratch() as folder:
        guest = Guest.create(node)
        guest.do("pause")
        guest.export(folder / "plain")
        [vm] = hypervisors(node, 1)
        volume = node.mount() / str(Path(f"/proc/{vm}/root/disk").stat().st_ino)
        start = fullest(folder / "plain/disk.img", mib)
        (mount := folder / "bindfs").mkdir()
        # With extended attributes, which a volume lacks, each write would cost a second request.
        passing = ["-f", "--multithreaded", "--xattr-none", "-o", "big_writes"]
        with started(["bindfs", *passing, folder / "plain", mount]) as bindfs:
            bindfs.wait_until(mount.is_mount)
            files = volume, mount / "disk.img"
            region = [f"--offset={start}m", f"--size={mib}m"]
            for file in files:
                fio(file, region, "read", 128 << 10, mib * MIB)
            rows = []
            for id, pattern, block, share in JOBS:
                run("sync", "--file-system", folder)
                moved = mib * MIB // share
                pairs = [
                    [
                        fio(file, [*region, f"--randseed={n}"], pattern, block, moved)
                        for file in files
                    ]
                    for n in range(fleet.rig.options.samples)
                ]
                ours, theirs = map(list, zip(*pairs))
                name = f"{moved // block} {pattern}s of {block >> 10} KiB"
                row = Row(id, "ms", {"at_least": 0.8})
                rows.append(row.measured(Figure(name, ours), Figure("through bindfs", theirs)))
        guest.delete()
    return rows


def fullest(image: Path, mib: int) -> int:
    """The MiB at which the region with the fewest holes starts, as a hole costs nothing to read."""
    filled = Counter(offset // MIB for offset, _ in images.pages(image))
    return max(sorted(filled), key=lambda start: sum(filled[start + n] for n in range(mib)))


def fio(file: Path, region: list[str], pattern: str, block: int, size: int) -> float:
    # Every request reaches the FUSE server, and the host's cache behind that stays warm.
    manner = ["--ioengine=psync", "--direct=1", "--invalidate=0", "--allow_file_create=0"]
    work = [f"--rw={pattern}", f"--bs={block}", f"--io_size={size}", *region]
    target = "--filename=" + str(file).replace(":", r"\:")
    report = run("fio", "--name=volume", "--output-format=json", target, *manner, *work)
    done = json.loads(report)["jobs"][0][pattern.removeprefix("rand")]
    if done["io_bytes"] != size:
        raise Failure(f"fio moved {done['io_bytes']} bytes of {size}")
    return float(done["lat_ns"]["mean"] * done["total_ios"] / 1e6)
