#!/usr/bin/env python3
"""The arithmetic and the clean-up of scripts/bench. No test starts a guest or asserts a time."""

import json
import mmap
import os
import subprocess
import sys
import tempfile
import unittest
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"
sys.path.insert(0, str(SCRIPTS))
sys.dont_write_bytecode = True

from benchmarks import (
    added_bytes,
    fork_memory,
    full_snapshot,
    images,
    nested,
    options,
    processes,
    relay,
    storing,
    volume,
)
from benchmarks.rows import MIB, Figure, Row, table


def row(goal, ours, theirs=None):
    return Row("a", "ms", goal).measured(Figure("ours", [ours]), theirs and Figure("", [theirs]))


def write_pages(path, pages):
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        for number, byte in pages.items():
            file.seek(number * images.PAGE)
            file.write(byte * images.PAGE)
        file.truncate(8 * MIB)


class Rows(unittest.TestCase):
    def test_percentiles_are_samples_that_were_taken(self):
        figure = Figure("", list(range(20, 0, -1))).to_json()
        self.assertEqual((figure["p50"], figure["p95"], figure["samples"]), (10, 19, 20))

    def test_a_goal_is_judged_in_its_own_direction_and_never_without_its_baseline(self):
        for judged, expected in [
            (row({"at_most": 1.5}, 2, 1), (2, False)),
            (row({"at_most": 1.5}, 2, 2), (1, True)),
            (row({"at_least": 5}, 2, 10), (5, True)),
            (row({"at_least": 5}, 10, 2), (0.2, False)),
            (row({"at_least": 5}, 2), (None, None)),
            (row({"limit": 40}, 41), (None, False)),
        ]:
            self.assertEqual((judged.ratio, judged.reached), expected)

    def test_a_row_that_the_client_left_unjudged_stays_so(self):
        unjudged = {**row({"at_least": 5}, 2, 10).to_json(), "reached": None}
        self.assertEqual(Row.from_json(unjudged).to_json(), unjudged)

    def test_the_table_says_what_is_missed_or_not_measured(self):
        text = table([row({"at_most": 1}, 2, 1), Row("b", "ms", {"limit": 1}, note="no KVM")])
        self.assertRegex(text, r"(?s)2x +at most 1x: MISSED.*\nb +NOT MEASURED.*\nb: no KVM")

    def test_the_baseline_is_the_peer_with_the_lowest_median(self):
        ours = Row.from_json(row({"at_least": 4}, 1).to_json())
        peers = {"lucky": [1, 9, 9], "steady": [5, 5, 5]}
        compared = added_bytes.against_the_best(ours, ours.measure, peers)
        self.assertEqual((compared.baseline.name, compared.reached), ("steady", True))
        self.assertIn("lucky", compared.note)


class Measures(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def test_a_new_page_is_not_zero_not_repeated_and_not_in_either_earlier_image(self):
        before, after = self.folder / "before", self.folder / "after"
        write_pages(before / "disk.img", {0: b"a"})
        write_pages(before / "memory.img", {})
        write_pages(after / "disk.img", {0: b"a", 1: b"\0", 900: b"b"})
        write_pages(after / "memory.img", {3: b"a", 4: b"b", 5: b"c"})
        self.assertEqual([page[:1] for page in storing.new_pages(before, after)], [b"b", b"c"])

    def test_fio_gets_the_region_with_the_fewest_holes(self):
        write_pages(self.folder / "disk", dict.fromkeys([0, 768, 769, 1024], b"x"))
        self.assertEqual(volume.fullest(self.folder / "disk", 2), 3)

    def test_private_memory_counts_written_pages_of_that_device_alone(self):
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            file.truncate(MIB)
            device = os.fstat(file.fileno()).st_dev
            with mmap.mmap(file.fileno(), MIB, mmap.MAP_PRIVATE) as memory:
                memory[: 3 * images.PAGE] = b"x" * 3 * images.PAGE
                smaps = Path("/proc/self/smaps").read_text()
        self.assertEqual(fork_memory.private_bytes(smaps, device), 3 * images.PAGE)

    def test_the_wire_delays_paces_and_drops_what_overflows_its_queue(self):
        wire = relay.Direction(delay=1, rate=10)
        for number in range(9):
            wire.send(bytes([number]) * 10, now=0)
        arrivals = {now: [packet[0] for packet in wire.arrived(now)] for now in (1.9, 2, 3, 99)}
        self.assertEqual(arrivals, {1.9: [], 2: [0], 3: [1], 99: [2]})


class FullSnapshot(unittest.TestCase):
    def test_the_baseline_judges_the_row_and_replaces_the_note_of_its_absence(self):
        ours = row({"at_least": 10}, 2).to_json()
        ours["note"] = "silent for 3 ms; its baseline, a `Full` snapshot, is not measured"
        compared = full_snapshot.with_baseline(Row.from_json(ours), Figure("", [18]))
        self.assertEqual((compared.ratio, compared.reached), (9, False))
        self.assertEqual(compared.note, f"silent for 3 ms; {full_snapshot.METHOD}")

    def test_its_guest_has_the_shape_of_the_one_that_was_checkpointed(self):
        shapes = [options.parse([f"--state={mib}"]).guest_mib for mib in (16, 228, 229, 1024)]
        self.assertEqual(shapes, [512, 512, 768, 1536])

    def test_no_limit_is_lifted_but_that_of_the_vms_own_cgroup(self):
        own = "4:memory:/box/thawbox-vm-01-af\n0::/\n"
        self.assertEqual(full_snapshot.own_cgroup(own), "thawbox-vm-01-af")
        with self.assertRaises(processes.Failure):
            full_snapshot.own_cgroup("0::/user.slice\n")


class Nested(unittest.TestCase):
    def report(self, ids, missing):
        rows = [replace(row({"at_least": 10}, 1, 20), id=id).to_json() for id in ids]
        return json.dumps({"rows": rows, "not_measured": dict.fromkeys(missing, "no room")})

    @contextmanager
    def guest(self, output, then):
        with processes.started(["sh", "-c", f'printf %s "$0"; {then}', output]) as process:
            yield nested.Run(process, list(nested.GROUPS))

    def test_a_groups_rows_come_marked_while_the_guest_works_on(self):
        output = self.report(["link_up", "checkpoint_stop"], ["migration"]) + "\n"
        with self.guest(output, "exec sleep 600") as run:
            [stop] = run.rows_of("checkpoint")
        self.assertRegex(table([stop]), r"checkpoint_stop \(nested\) .* 20x .*reached")
        self.assertTrue(stop.to_json()["nested"])

    def test_a_guest_that_ends_early_is_quoted_and_keeps_what_it_finished(self):
        whole = self.report(["checkpoint_stop"], ["migration"])
        with self.guest(f"{whole}\nout of memory\n{whole[:20]}", "exit 125") as run:
            with self.assertRaisesRegex(processes.Failure, "ended with 125\n  out of memory$"):
                run.rows_of("migration")
            self.assertEqual(len(run.rows_of("checkpoint")), 1)

    def test_a_group_has_failed_only_if_its_own_report_says_so(self):
        lines = [self.report([], nested.GROUPS)]
        self.assertIsNone(nested.reported(lines, 1, "migration"))
        with self.assertRaisesRegex(processes.Failure, "nested: no room"):
            nested.reported(lines, 0, "checkpoint")

    def test_its_groups_come_last_after_its_own_link(self):
        order = nested.last(["checkpoint", "suspend", "migration", "fork"])
        self.assertEqual(order, ["suspend", "fork", nested.LINK, "checkpoint", "migration"])


class Running(unittest.TestCase):
    def test_an_interrupt_ends_what_was_started(self):
        with self.assertRaises(SystemExit), processes.started(["sleep", "600"]) as sleeper:
            sys.exit()
        self.assertFalse(Path(f"/proc/{sleeper.pid}").exists())

    def test_a_failure_quotes_its_program(self):
        with self.assertRaisesRegex(processes.Failure, "sh ended with 3\n  broken"):
            processes.run("sh", "-c", "echo broken >&2; exit 3")

    def test_bad_arguments_are_refused_before_anything_is_installed(self):
        for arguments, complaint in [
            (["gatway"], "there is no group gatway"),
            (["--samples", "0"], "from 1 to 1000"),
            (["--json", "/missing/rows.json"], "cannot be a file"),
        ]:
            command = [SCRIPTS / "bench", *arguments]
            ended = subprocess.run(command, capture_output=True, text=True, check=False)
            self.assertEqual((ended.returncode, ended.stdout), (2, ""))
            self.assertIn(complaint, ended.stderr)


if __name__ == "__main__":
    unittest.main()
