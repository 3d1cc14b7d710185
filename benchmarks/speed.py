"""Times reductions and checks beside their peers, in one table: `python benchmarks/speed.py out/models`.

The folder needs the text reader that `pretrained_models.py` writes. The other models are built there.
"""

import os
import sys
import tempfile
from pathlib import Path

import checks
import peers
import wide
from tabulate import tabulate

REDUCTIONS = ("ort_layernorm_keepdims0", "openvino_roialign_default_sampling", peers.FX_CASE)
WIDTH = 2000
PEER_SECONDS = 120


def rows(models, scratch):
    for name in REDUCTIONS:
        (peer, theirs), (_, ours) = (
            (tool, reduce(scratch / name / str(position)))
            for position, (tool, reduce) in enumerate(peers.tools(name, models, PEER_SECONDS).items())
        )
        yield f"`reduce` {name}", peer, theirs.seconds, ours.seconds, ours.seconds / theirs.seconds, ours.share
    *_, seconds, share = wide.measured(WIDTH, scratch)
    yield f"`reduce` {WIDTH:,} ops side by side", None, None, seconds, None, share
    for name in checks.ROWS:
        compiler, outcome, alone, seconds, told = checks.measured(name, models)
        assert outcome == "pass", f"{name} gives {outcome}"
        yield f"`check` {name}", f"a script on {compiler}", alone, seconds, seconds / alone, None
        yield "... until `agreement`", None, alone, told, told / alone, None


def main(models):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        table = list(rows(models.absolute(), Path(scratch)))
    header = ["Row", "Peer", "Its seconds", "Ours", "Ours over its", "Compiler's share"]
    print(tabulate(table, header, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
