"""One hunt: from entries, through their neighbours, to folders of new, reduced bugs."""

import contextlib
import io
import itertools
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnrepro.corpus.entry import Entry, load_entry
from nnrepro.corpus.expectations import recorded
from nnrepro.errors import InputError, NothingToReduce
from nnrepro.loading import load_file
from nnrepro.reducer.checker import Checker
from nnrepro.reducer.dialect import Dialect
from nnrepro.reducer.graph import Graph
from nnrepro.reducer.hunt.known import Known, ops_of
from nnrepro.reducer.hunt.neighbours import Neighbour, Seed, is_fair, neighbours
from nnrepro.reducer.hunt.seeds import load_seed
from nnrepro.reducer.hunt.suspects import excuse, references_agree, suspects
from nnrepro.reducer.journal import Journal
from nnrepro.reducer.plan import Plan
from nnrepro.reducer.reduction import reduce_model
from nnrepro.reducer.result import Reduction
from nnrepro.reducer.store import Store
from nnrepro.runners.judge import Judge
from nnrepro.runners.registry import Compiler
from nnrepro.scratch import scratch_folder
from nnrepro.settings import Settings
from nnrepro.verdict import Outcome, Verdict

CHECK_SECONDS = 60.0
"""The default limit: every neighbour is tiny."""
REDUCTION_SECONDS = 120.0
ONNX_WEIGHT = 10
"""An ONNX check costs a fraction of a PyTorch one, so ONNX entries are drawn this much more often."""


@dataclass
class Hunt:
    """Use it in a `with` block."""

    compiler: Compiler
    judge: Judge
    settings: Settings
    seed: int = 0
    jobs: int = 1
    deadline: float = float("inf")
    tally: Counter[str] = field(default_factory=Counter)
    """What became of each neighbour."""

    def __enter__(self) -> "Hunt":
        self._stack = contextlib.ExitStack()
        self._scratch = self._stack.enter_context(scratch_folder())
        (store := self._scratch / "store").mkdir()
        self._checker = Checker(self.judge, self.compiler, Store(store), Journal(io.BytesIO()), self.jobs)
        self._limits = self.settings.over(Settings(CHECK_SECONDS))
        self._known = Known()
        return self

    def __exit__(self, *exception: object) -> None:
        self._checker.close()
        self.judge.references.reset()
        self._stack.close()

    def _has_time(self) -> bool:
        return time.monotonic() < self.deadline

    def _seed(self, entry: Entry) -> Seed | None:
        self.judge.references.reset()
        return load_seed(entry, self.judge.references, self._checker.store)

    def learn(self, entries: Sequence[Entry]) -> list[Seed]:
        """Note the entries' open bugs, and return those entries that are fit to start from."""
        runner, seeds = self.compiler.runner, []
        # By export, a PyTorch entry would only give the same compiler ONNX models at many times the cost.
        kinds = ["onnx"] * bool(runner.compile_onnx) + ["torch"] * bool(runner.compile_torch)
        release = self.judge.release(self.compiler, kinds[0])
        for entry in itertools.takewhile(lambda _: self._has_time(), entries):
            seed = self._seed(entry) if entry.kind() in kinds else None
            failures = recorded(entry.record, str(self.compiler.for_kind(entry.kind())), release, twin=False)
            ops = ops_of(seed.dialect, seed.graph) if seed else Counter()
            self._known.bugs += [(signature, ops) for failure in failures for signature in failure.signature]
            if seed and not any(failure.outcome in (Outcome.TIMEOUT, Outcome.MEMORY) for failure in failures):
                seeds += [seed] * (ONNX_WEIGHT if entry.kind() == "onnx" and len(kinds) > 1 else 1)
        return seeds

    def failing(
        self, seeds: Sequence[Seed], others: Sequence[Seed], most: int | None = None
    ) -> Iterator[tuple[Neighbour, Verdict]]:
        """Neighbours that fail in a way that no known bug explains. With `most`, they keep their entry's ops."""
        drawn = itertools.islice(neighbours(seeds, others, self.seed, most is not None, self._has_time), most)
        in_time = itertools.takewhile(lambda _: self._has_time(), drawn)
        for neighbour, verdict in suspects(in_time, self._checker, self._limits, self.tally):
            if self._known.explains(verdict, ops_of(neighbour.seed.dialect, neighbour.graph)):
                self.tally["known"] += 1
            else:
                yield neighbour, verdict

    def _reduced(self, neighbour: Neighbour, folder: Path) -> Reduction:
        def admits(dialect: Dialect, graph: Graph) -> bool:
            return is_fair(dialect, graph) and references_agree(self._checker, dialect, graph)

        path = neighbour.seed.dialect.save(neighbour.graph, folder, "model")
        fragment = load_file(path, inputs=None if path.suffix == ".py" else folder / "inputs.npz")
        budget = max(1.0, min(REDUCTION_SECONDS, self.deadline - time.monotonic()))
        plan = Plan(folder / "reduced", self._limits, budget=budget, jobs=self.jobs, admits=admits)
        return reduce_model(fragment, self.compiler, self.judge, plan)[0]

    def _triage(self, neighbour: Neighbour, verdict: Verdict, folder: Path) -> tuple[str, Reduction | None]:
        if verdict.signature.message:
            self._known.bugs.append((str(verdict.signature), Counter()))
        try:
            result = self._reduced(neighbour, folder)
        except (NothingToReduce, InputError):
            return "not reproduced" if self._has_time() else "out of time", None
        entry = load_entry(result.folder)
        seed, again = self._seed(entry), self.judge.check(entry.fragment(), self.compiler, self._limits)
        if not (seed and result.verified) or excuse(again):
            return "doubtful", None
        ops = ops_of(seed.dialect, seed.graph)
        is_known = again.signature != verdict.signature or not verdict.signature.message
        is_known = is_known and self._known.holds(again, ops)
        self._known.bugs.append((str(again.signature), ops))
        return ("known", None) if is_known else ("new", result)

    def new_bug(self, neighbour: Neighbour, verdict: Verdict, output: Path) -> Reduction | None:
        """Reduce a failing neighbour, and keep it under `output` unless it comes down to a known bug."""
        (folder := self._scratch / "bug").mkdir()
        try:
            fate, result = self._triage(neighbour, verdict, folder)
            self.tally[fate] += 1
            return result and _kept(result, self.compiler.name, output)
        finally:
            shutil.rmtree(folder)


def _kept(result: Reduction, compiler: str, output: Path) -> Reduction:
    """As an entry that appears whole."""
    ops = load_entry(result.folder).record.title.partition(":")[0].split(", ")[:4]
    stem = re.sub(r"[\W_]+", "_", "_".join([compiler, *(op.rpartition(".")[2] for op in ops)])).strip("_").lower()[:80]
    staged = shutil.copytree(result.folder, output / ".new", ignore=shutil.ignore_patterns(".*", "side-finds"))
    names = (stem if number == 1 else f"{stem}_{number}" for number in itertools.count(1))
    folder = staged.rename(next(output / name for name in names if not (output / name).exists()))
    return result.model_copy(update={"folder": folder})
