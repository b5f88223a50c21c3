"""Takes the paths of thawbox, MinIO and the base images, how Firecracker is to run (`directly` or
`nested`), and then the user's arguments."""

import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

from . import (
    added_bytes,
    client,
    fork_memory,
    full_snapshot,
    gateway,
    link,
    nested,
    node_memory,
    storing,
    volume,
)
from .fleet import Fleet, cores, new_fleet
from .options import Options, parse
from .processes import Failure, say, sizes
from .rig import BUCKET, Rig, scratch
from .rows import Row, table

# `thawbox bench` measures the rest.
OWN_GROUPS: dict[str, Callable[[Fleet], list[Row]]] = {
    "bytes": added_bytes.measure,
    "checkpoint": full_snapshot.measure,
    "fork_memory": fork_memory.measure,
    "gateway": gateway.measure,
    "volume": volume.measure,
    "node_memory": node_memory.measure,
}
WITH_WORKLOADS = {"bytes", "suspend", "fork", "fork_memory"}
STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
KEPT_VARIABLES = ("PATH", "CARGO_TARGET_DIR", *nested.PROGRAMS)


@dataclass
class Report:
    options: Options
    # Each group that has no rows, and why.
    not_measured: dict[str, str]
    rows: list[Row] = field(default_factory=list)
    emulated: bool = False
    load_at_start: float = field(default_factory=lambda: os.getloadavg()[0])

    def hardware(self) -> str:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        model = next(line.partition(": ")[2] for line in lines if line.startswith("model name"))
        gib = sizes(Path("/proc/meminfo").read_text())["MemTotal"] >> 30
        return f"{cores()} cores of {model}, {gib} GiB, Linux {os.uname().release}"

    def save(self) -> None:
        if self.options.json:
            report = {
                "emulated": self.emulated,
                "hardware": self.hardware(),
                "load_at_start": self.load_at_start,
                "options": asdict(self.options),
                "rows": [row.to_json() for row in self.rows],
                "not_measured": self.not_measured,
            }
            self.options.json.write_text(json.dumps(report, default=str) + "\n")

    def text(self) -> str:
        lines = [table(self.rows)]
        lines += [f"{group}: NOT MEASURED: {why}" for group, why in self.not_measured.items()]
        lines.append(f"{self.hardware()}; the load was {self.load_at_start:.1f} at the start.")
        if self.emulated:
            lines.append("The guests were emulated, so these times say little of KVM's.")
        if any(row.nested for row in self.rows):
            lines.append("Nested rows ran with their nodes, link and bucket inside an emulator.")
        slow = {row.nested for row in self.rows if row.id.startswith("link_") and not row.reached}
        for link_name in sorted("nested link" if inside else "link" for inside in slow):
            lines.append(
                f"The {link_name} was slower than it should be: do not trust times that cross it."
            )
        return "\n".join(lines)

    def failed(self) -> bool:
        notes = (row.note or "" for row in self.rows)
        return bool(self.not_measured) or any(note.startswith("failed") for note in notes)


def stop(number: int, _: object) -> None:
    for other in STOPPING:
        signal.signal(other, lambda *_: None)
    say("cleaning up")
    raise SystemExit(128 + number)


def isolate(folder: Path) -> None:
    """No setting of the user's reaches a node or a peer, and none writes outside the folder."""
    kept = {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}
    os.environ.clear()
    os.environ.update(kept, HOME=str(folder), TMPDIR=str(folder), LC_ALL="C.UTF-8")
    tempfile.tempdir = str(folder)


def measure(rig: Rig, report: Report, until_the_end: ExitStack, *, nest: bool) -> None:
    options = rig.options

    @cache
    def fleet() -> Fleet:
        numpy = "analyst" in options.workloads and not WITH_WORKLOADS.isdisjoint(options.groups)
        with ExitStack() as parts:
            parts.enter_context(rig.bucket())
            made = parts.enter_context(new_fleet(rig, f"s3://{BUCKET}/fleet", interpreter=numpy))
            until_the_end.push(parts.pop_all())
        return made

    @cache
    def inside() -> nested.Run:
        return until_the_end.enter_context(nested.running(rig))

    def rows_of(group: str) -> list[Row]:
        if group == nested.LINK:
            return inside().rows_of("link")
        if nest and group in nested.GROUPS:
            return inside().rows_of(group)
        if group == "link":
            return link.measure(rig.far_side, options.transfer, options.samples)
        if group == "storing":
            return storing.measure(rig)
        if group in OWN_GROUPS:
            return OWN_GROUPS[group](fleet())
        return client.measure(fleet(), group)

    for group in list(report.not_measured):
        say(f"measuring {group}")
        try:
            report.rows += rows_of(group)
            del report.not_measured[group]
        except (Failure, OSError) as error:
            say(f"{group} failed: {error}")
            report.not_measured[group] = str(error)
        report.emulated = rig.emulated
        report.save()


def main() -> int:
    thawbox, minio, base_images = map(Path, sys.argv[1:4])
    options = parse(sys.argv[5:])
    nest = sys.argv[4] == "nested"
    groups = nested.last(options.groups) if nest else options.groups
    report = Report(options, dict.fromkeys(["link", *groups], "the run ended early"))
    for number in STOPPING:
        signal.signal(number, stop)
    try:
        with scratch(options.work_dir) as folder:
            isolate(folder)
            with link.far_side() as far_side, ExitStack() as stack:
                rig = Rig(options, thawbox, minio, base_images, far_side)
                measure(rig, report, stack, nest=nest)
    except Failure as error:
        print(f"error: {error}", file=sys.stderr)
    finally:
        print(report.text())
    return int(report.failed())


if __name__ == "__main__":
    sys.exit(main())
