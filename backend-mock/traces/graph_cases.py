"""The programs that `record_graphs.py` runs: named ones from a file, and seeded ones."""

from __future__ import annotations

import random
from pathlib import Path

Case = tuple[str, list[str]]

LANES = 3
LEAVES = ["kernel", "kernel", "kernel", "copy", "fill", "host"]


def named(file: Path) -> list[Case]:
    cases: list[Case] = []
    for line in file.read_text(encoding="utf-8").splitlines():
        if line.startswith("case "):
            cases.append((line.removeprefix("case "), []))
        elif line and not line.startswith("#"):
            cases[-1][1].append(line)
    return cases


def generate(seed: int) -> Case:
    return f"generated-{seed}", Generator(seed).program()


class Generator:
    """Makes a program with no race, whichever of its changes the driver accepts.

    A node is in one lane, and touches only that lane's two buffers, or is in them all. It follows
    the last node of each of its lanes, and whatever work replaces its own keeps to the same lanes.
    """

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self.calls: list[str] = []
        self.graphs = 0
        # The driver may or may not resize a fill with no gaps, so all of those have one shape.
        size = self.rng.choice([1, 2, 4])
        self.dense = f"{size} {size} {self.rng.randint(2, 4)}"

    def program(self) -> list[str]:
        rng = self.rng
        self.lanes = [
            list(range(LANES)) if rng.random() < 0.25 else [rng.randrange(LANES)]
            for _ in range(rng.randint(1, 7))
        ]
        self.forms = [self.form() for _ in self.lanes]
        self.overlapping = [rng.random() < 0.5 for _ in self.lanes]
        source = self.build(self.forms)
        self.calls += [
            f"count {source}",
            f"instantiate x {source}{rng.choice(['', ' by-node'])}",
        ]
        for _ in range(rng.randint(1, 3)):
            if rng.random() < 0.5:
                self.calls.append("hold s0")
            for _ in range(rng.randint(1, 3)):
                for _ in range(rng.randint(0, 2)):
                    self.change(source)
                self.calls.append(f"launch x {rng.choice(['s0', 's0', 's1'])}")
            self.calls.append("read")
        return self.calls

    def change(self, source: str) -> None:
        """Patches a node or updates the graph, mostly in a way that keeps its form."""
        index = self.rng.randrange(len(self.forms))
        forms = list(self.forms)
        if self.rng.random() < 0.2:
            forms[index] = self.form()
        if self.rng.random() < 0.25 or forms[index] == "empty":
            graph = self.build(forms)
            self.calls.append(f"update x {graph}")
        else:
            work = self.work(forms[index], self.lanes[index])
            self.calls.append(f"patch x {source}n{index} {work}")

    def build(self, forms: list[str]) -> str:
        graph = self.new_graph()
        self.calls.append(f"graph {graph}")
        last: dict[int, int] = {}
        for index, (form, lanes) in enumerate(zip(forms, self.lanes)):
            edges = [
                f"~{graph}n{earlier}"
                if self.overlapping[index] and form == forms[earlier] == "kernel"
                else f"{graph}n{earlier}"
                for earlier in sorted({last[lane] for lane in lanes if lane in last})
            ]
            work = self.work(form, lanes)
            after = f" after {' '.join(edges)}" if edges else ""
            self.calls.append(f"add {graph} {graph}n{index} {work}{after}")
            last.update(dict.fromkeys(lanes, index))
        return graph

    def new_graph(self) -> str:
        self.graphs += 1
        return f"g{self.graphs}"

    def form(self) -> str:
        """The part of a node's work that a change must keep."""
        kind = self.rng.choice([*LEAVES, "child", "child", "empty"])
        if kind == "child":
            parts = [
                self.leaf(self.rng.choice(LEAVES))
                for _ in range(self.rng.randint(0, 3))
            ]
            return ",".join(["child", *parts])
        return self.leaf(kind)

    def leaf(self, kind: str) -> str:
        if kind == "copy":
            return f"copy {self.rng.choice('ddp')} {self.rng.choice('ddp')}"
        if kind == "fill":
            return f"fill {self.rng.choice([self.dense, self.dense, '1 4 3', '1 4 4', '4 8 2'])}"
        return kind

    def work(self, form: str, lanes: list[int]) -> str:
        rng = self.rng

        def place(memory: str, start: int = 0) -> str:
            return f"{memory}{rng.choice(lanes)}+{start + rng.choice([0, 4, 8])}"

        if form.startswith("child"):
            graph = self.new_graph()
            parts = " ; ".join(self.work(part, lanes) for part in form.split(",")[1:])
            self.calls.append(f"capture {graph} s1 {parts}".rstrip())
            return f"child {graph}"
        kind, *details = form.split()
        value = rng.randint(1, 255)
        if kind == "kernel":
            name = rng.choice(["mix", "mix", "mix", "set"])
            return f"{name} {place(rng.choice('ddp'))} {value} {rng.randint(1, 6)}"
        if kind == "copy":
            source, target = map(place, details, rng.sample([0, 16], 2))
            return f"copy {source} {target} {rng.randint(1, 8)}"
        if kind == "fill":
            return f"fill {place('d')} {value} {' '.join(details)}"
        if kind == "host":
            return f"host {place('p')} {value}"
        return kind
