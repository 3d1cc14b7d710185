"""Reads what a runner reported of its compiler's passes during one check."""

import json
from dataclasses import dataclass, field


@dataclass
class Trace:
    groups: dict[str, list[str]] = field(default_factory=dict)
    """Each group's passes that can be switched off, in the order in which they first ran."""
    parts: dict[str, list[str]] = field(default_factory=dict)
    """The passes inside each pass that has any."""
    running: str = ""
    """The pass that had not ended when the check did."""
    graphs: list[tuple[str, str]] = field(default_factory=list)
    """The graph as imported, and then after each pass that changed it, with the name of that pass."""


def read_trace(text: str) -> Trace:
    trace = Trace()
    for line in text.split("\n")[:-1]:  # a crash may have cut the last line short
        event = json.loads(line)
        if "running" in event:
            trace.running = event["running"]
        elif "graph" in event:
            trace.graphs.append((event["after"], event["graph"]))
        else:
            table, key = (trace.parts, event["inside"]) if event["inside"] else (trace.groups, event["group"])
            if event["name"] not in table.setdefault(key, []):
                table[key].append(event["name"])
    return trace
