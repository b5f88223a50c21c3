"""Runs the groups that need Firecracker in nested-run's guest, for a host without KVM.

This whole package runs again in there, with a link, a bucket and a fleet of its own. The guest's
output is the only way back, so the report comes as a line of JSON after each group.

Run alone, this module says by its status whether a command line names any such group.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from .guest import WORKLOADS
from .options import parse
from .processes import Failure, Process, say, started
from .rig import Rig
from .rows import Row

GROUPS = ("checkpoint", "migration")
LINK = "nested link"
REPORT = '{"'
PACKAGE = Path(__file__).resolve().parent
PROGRAMS = ("THAWBOX_FIRECRACKER", "THAWBOX_JAILER")


@dataclass
class Run:
    guest: Process
    # In the order in which the guest reports them.
    groups: list[str]
    steps_passed_on: int = 0

    def rows_of(self, group: str) -> list[Row]:
        """Waits for that group alone, so that a later mishap does not lose it."""
        while True:
            status = self.guest.child.poll()
            *lines, _unfinished = self.guest.output.read_text(errors="replace").split("\n")
            self.pass_on_steps(lines)
            if (rows := reported(lines, self.groups.index(group), group)) is not None:
                return rows
            if status is not None:
                # The errors of the guest's command are in its output.
                said = [line for line in lines if not line.startswith(REPORT)][-5:]
                raise self.guest.failure("\n  ".join([f"ended with {status}", *said]))
            time.sleep(1)

    def pass_on_steps(self, lines: list[str]) -> None:
        steps = [line.removeprefix("==> ") for line in lines if line.startswith("==> ")]
        for step in steps[self.steps_passed_on :]:
            say(f"nested: {step}")
        self.steps_passed_on = len(steps)


@contextmanager
def running(rig: Rig) -> Iterator[Run]:
    rig.emulated = True
    with started(command(rig)) as guest:
        guest.name = "the nested guest"
        yield Run(guest, ["link", *among(rig.options.groups)])


def reported(lines: list[str], place: int, group: str) -> list[Row] | None:
    """None until the guest has got that far."""
    reports = [line for line in lines if line.startswith(REPORT)]
    if len(reports) <= place:
        return None
    report = json.loads(reports[place])
    if why := report["not_measured"].get(group):
        raise Failure(f"nested: {why}")
    rows = (Row.from_json(row) for row in report["rows"])
    return [replace(row, nested=True) for row in rows if row.id.startswith(f"{group}_")]


def among(groups: list[str]) -> list[str]:
    return [group for group in groups if group in GROUPS]


def last(groups: list[str]) -> list[str]:
    """The guest works through its groups unasked, so no other may be measured meanwhile."""
    return [*(group for group in groups if group not in GROUPS), LINK, *among(groups)]


def command(rig: Rig) -> list[str | Path]:
    options = rig.options
    files = [
        PACKAGE,
        WORKLOADS,
        rig.thawbox,
        rig.minio,
        *rig.thawbox.parent.glob("thawbox-agent"),
        *rig.base_images.glob("thawbox-base-*"),
        *(os.environ[name] for name in PROGRAMS),
    ]
    return [
        PACKAGE.parent / "nested-run",
        # A guest's memory is there three times over: in its VM, in an image, and in a node's cache.
        *("--memory", str(3072 + 3 * options.guest_mib)),
        # Only against an emulator that hangs.
        *("--timeout", str(3600 + (options.samples + 2) * options.guest_mib)),
        *("--work-dir", tempfile.gettempdir()),
        *(part for file in files for part in ("--with", str(file))),
        "--",
        *("env", f"PYTHONPATH={PACKAGE.parent}"),
        *(f"{name}={os.environ[name]}" for name in PROGRAMS),
        *("python3", "-m", PACKAGE.name, rig.thawbox, rig.minio, rig.base_images, "directly"),
        *among(options.groups),
        *(f"--{size}={getattr(options, size)}" for size in ("samples", "state", "transfer")),
        "--json=/dev/stdout",
    ]


if __name__ == "__main__":
    sys.exit(not among(parse(sys.argv[1:]).groups))
