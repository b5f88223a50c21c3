"""The command line. Run alone, this module only checks one."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

GROUPS = {
    "link": "only the check of the link, which every run begins with",
    "bytes": "bytes added by checkpoints, against restic, borg and casync",
    "wake": "an empty node's first command, against a download of the whole image",
    "scaling": "the same with ten times the state, and after many checkpoints",
    "checkpoint": "how long a checkpoint stops a guest, against Firecracker's Full snapshot",
    "suspend": "a suspend, against an upload of the whole image",
    "migration": "how long a migration stops a guest, against moving the whole image",
    "create": "a create from a pool, against a repeat command",
    "fork": "a fork, against a checkpoint and restores",
    "fork_memory": "the memory private to an idle fork",
    "storing": "storing new pages, against zstd and restic",
    "gateway": "a download through the gateway, against a direct one",
    "volume": "fio on a volume, against bindfs",
    "node_memory": "the node's memory and its list, with many sandboxes",
}
WORKLOADS = ["analyst", "compile", "install"]


@dataclass
class Options:
    groups: list[str]
    workloads: list[str]
    json: Path | None
    work_dir: Path
    samples: int
    bytes_samples: int
    state: int
    transfer: int
    checkpoints: int
    forks: int
    idle: int
    running: int
    suspended: int

    @property
    def guest_mib(self) -> int:
        """The memory that `thawbox bench` gives a guest for that state."""
        return (self.state + self.state // 8 + 511) // 256 * 256


def between(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"give a whole number from {least} to {most}")
        return int(text)

    return number


def parse(arguments: list[str]) -> Options:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Measures Thawbox beside its peers. It exits with 1 if a measurement fails,\n"
        "but not for a missed goal. The machine should be otherwise idle.\n\n"
        "The goals of checkpoint and migration are for Firecracker. Without KVM, they are\n"
        "measured nested in an emulator if THAWBOX_FIRECRACKER and THAWBOX_JAILER are set.",
        epilog="groups:\n" + "\n".join(f"  {name:13}{what}" for name, what in GROUPS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("groups", nargs="*", metavar="GROUP", help="what to measure (all)")
    add("--workload", dest="workloads", action="append", choices=WORKLOADS, help="repeatable (all)")
    add("--json", type=Path, metavar="FILE", help="also write the rows here, after each group")
    add("--work-dir", type=Path, default="/var/tmp", metavar="DIR", help="for all data (/var/tmp)")
    for flag, unit, default, least, most, meaning in [
        ("--samples", "COUNT", 10, 1, 1000, "how often each measure is taken"),
        ("--bytes-samples", "COUNT", 3, 1, 1000, "the same for bytes, where one takes minutes"),
        ("--state", "MIB", 1024, 16, 5120, "a guest's memory in use"),
        ("--transfer", "MIB", 256, 1, 512, "what link, gateway and volume move in a sample"),
        ("--checkpoints", "COUNT", 100, 1, 10_000, "how many age a sandbox for scaling"),
        ("--forks", "COUNT", 16, 2, 100, "how many copies a fork makes"),
        ("--idle", "SECONDS", 20, 1, 600, "how long a guest idles"),
        ("--running", "COUNT", 50, 1, 1000, "running sandboxes for node_memory"),
        ("--suspended", "COUNT", 5000, 1, 100_000, "suspended ones"),
    ]:
        meaning += f" ({default})"
        add(flag, type=between(least, most), default=default, metavar=unit, help=meaning)

    options = Options(**vars(parser.parse_intermixed_args(arguments)))
    for name in options.groups:
        if name not in GROUPS:
            parser.error(f"there is no group {name}; choose from {', '.join(GROUPS)}")
    if not options.work_dir.is_dir():
        parser.error(f"--work-dir: {options.work_dir} is not a folder")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json: {options.json} cannot be a file")
    options.groups = [name for name in GROUPS if name in (options.groups or GROUPS)]
    options.workloads = [name for name in WORKLOADS if name in (options.workloads or WORKLOADS)]
    return options


if __name__ == "__main__":
    parse(sys.argv[1:])
