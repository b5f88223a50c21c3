"""A checkpoint of new pages, against zstd and restic on just those pages.

All three write to the local disk, since the link would hide what their processors do. The peers get
the pages sorted out for them, while the node also has to find them.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from . import images
from .fleet import cores, new_fleet
from .guest import Guest
from .peers import restic
from .processes import run, say, timed
from .rig import Rig, scratch
from .rows import Figure, Row, show

AGAINST_ZSTD = Row("storing_zstd", "ms", {"at_least": 0.7})
AGAINST_RESTIC = Row("storing_restic", "ms", {"at_least": 2})


def measure(rig: Rig) -> list[Row]:
    mib = rig.options.state
    shape = {"memory_mib": rig.options.guest_mib}
    ours, zstd, backups, amounts = [], [], [], []
    with scratch() as store, new_fleet(rig, f"file://{store}") as fleet, fleet.node("a") as node:
        for sample in range(rig.options.samples):
            say(f"storing: sample {sample + 1}")
            with scratch() as folder:
                guest = Guest.create(node, resources=shape)
                guest.export(folder / "before")
                guest.hold(mib)
                guest.run("sync")
                run("sync", "--file-system", folder)
                ours.append(timed(guest.do, "checkpoint"))
                [newest, *_] = node.send("GET", f"/v1/sandboxes/{guest.id}/snapshots")["data"]
                node.export(newest["id"], folder / "after")
                guest.delete()
                with (new := folder / "new").open("wb") as file:
                    file.writelines(new_pages(folder / "before", folder / "after"))
                run("sync", "--file-system", folder)
                amounts.append(float(new.stat().st_size))
                zstd.append(timed(run, "zstd", "-3", f"-T{cores()}", "--quiet", new))
                backups.append(back_up(new, folder))
    stored = Figure(f"checkpoint {show(Figure('', amounts).p50, 'bytes')} of new pages", ours)
    return [
        AGAINST_ZSTD.measured(stored, Figure(f"zstd -3 -T{cores()}", zstd)),
        AGAINST_RESTIC.measured(stored, Figure("restic, less a backup of nothing", backups)),
    ]


def new_pages(before: Path, after: Path) -> Iterator[bytes]:
    seen = set()
    for folder in (before, after):
        for name in images.NAMES:
            for _, page in images.pages(folder / name):
                if (digest := hashlib.sha256(page).digest()) not in seen:
                    seen.add(digest)
                    if folder == after:
                        yield page


def back_up(file: Path, home: Path) -> float:
    """Each run of restic first derives its key, which a running node has done long before."""
    (nothing := home / "nothing").touch()
    restic(home, "init", "--repository-version=2")
    starting = min(timed(restic, home, "backup", nothing) for _ in range(2))
    return timed(restic, home, "backup", file) - starting
