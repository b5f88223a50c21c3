"""The node's memory and a page of its list, before and after many sandboxes are suspended."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode

from .fleet import Fleet, Node, cores
from .guest import Guest, hypervisors
from .processes import Failure, say, sizes, timed
from .rows import MIB, Figure, Row, show

# What still counts as the same.
SAME = {"at_most": 1.1}
LARGEST_PAGE = 1000


def measure(fleet: Fleet) -> list[Row]:
    running, suspended = fleet.rig.options.running, fleet.rig.options.suspended
    with fleet.node("a", "--memory-cache-size=32MiB") as node:
        say(f"starting {running} sandboxes")
        guests = [Guest.create(node, checkpoint_interval="1m") for _ in range(running)]
        for guest in guests:
            guest.run("true")
        few = resident(node, f"the node with {running} running")
        short = page(node, f"a list of {running}", skip=0)

        # Its bounded indexes fill during the first half.
        suspend(node, range(suspended // 2))
        half = resident(node, f"with {suspended // 2} suspended")
        suspend(node, range(suspended // 2, suspended))
        hypervisors(node, running)
        many = resident(node, f"with {running} running and {suspended} suspended")
        anonymous = status(node)["RssAnon"]
        first = page(node, f"the first {running} of {running + suspended}", skip=0)
        last = page(node, f"the last {running} of {running + suspended}", skip=suspended)
        for guest in guests:
            guest.delete()
    limit = {"limit": float((150 + 2 * running) * MIB)}
    note = f"all that is resident, caches too; {anonymous // MIB} MiB of it is anonymous"
    at_first = f"{few.name}: {show(few.p50, 'bytes')}"
    return [
        Row("node_memory", "bytes", limit).measured(many, note=note),
        Row("node_memory_growth", "bytes", SAME).measured(many, half, at_first),
        Row("list_first_page", "ms", SAME).measured(first, short),
        Row("list_last_page", "ms", SAME).measured(last, short),
    ]


def suspend(node: Node, numbers: range) -> None:
    def one(number: int) -> None:
        if number % 100 == 0:
            say(f"suspended {number} of {node.rig.options.suspended}")
        Guest.create(node).do("suspend")

    # Each waits for the link about half of the time.
    pool = ThreadPoolExecutor(2 * cores())
    try:
        list(pool.map(one, numbers))
    finally:
        pool.shutdown(cancel_futures=True)


def status(node: Node) -> dict[str, int]:
    return sizes(Path(f"/proc/{node.pid}/status").read_text())


def resident(node: Node, name: str) -> Figure:
    options = node.rig.options
    time.sleep(options.idle)
    values: list[float] = []
    for _ in range(options.samples):
        time.sleep(1)
        values.append(status(node)["VmRSS"])
    return Figure(name, values)


def page(node: Node, name: str, skip: int) -> Figure:
    options = node.rig.options
    cursor: dict[str, str] = {}

    def path(limit: int) -> str:
        return "/v1/sandboxes?" + urlencode({"limit": limit, **cursor})

    for skipped in range(0, skip, LARGEST_PAGE):
        cursor["cursor"] = node.send("GET", path(min(skip - skipped, LARGEST_PAGE)))["next_cursor"]
    wanted = path(options.running)
    if (listed := len(node.send("GET", wanted)["data"])) != options.running:
        raise Failure(f"a page of {options.running} sandboxes has {listed}")
    # A request is so short that it takes many to tell a tenth from noise.
    return Figure(name, [timed(node.send, "GET", wanted) for _ in range(20 * options.samples)])
