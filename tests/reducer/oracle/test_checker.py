import hashlib
import io
import threading

from small_graphs import FAILS, PASSES, STORE, chain, parse, real_checker

from nnrepro.core.arrays import array_digest
from nnrepro.core.settings import Settings
from nnrepro.core.verdict import Outcome
from nnrepro.reducer.oracle.journal import Journal


def test_a_candidate_is_checked_once_for_each_attempt(tmp_path):
    checker = real_checker(tmp_path, lambda model: FAILS)
    for attempt in (0, 0, 1, 1):
        assert checker.submit(*parse(chain("Sin")), Settings(), attempt).result() == FAILS
    assert len(checker.judge.cases) == checker.checks == 2


def test_a_check_under_way_is_shared(tmp_path):
    may_end = threading.Event()
    checker = real_checker(tmp_path, lambda model: may_end.wait() and FAILS)
    try:
        first, second = (checker.submit(*parse(chain("Sin")), Settings()) for _ in range(2))
        assert first is second and not checker.has_room
    finally:
        may_end.set()
    assert first.result() == FAILS and checker.has_room


def test_a_candidate_that_is_not_admitted_is_invalid_and_costs_no_check(tmp_path):
    checker = real_checker(tmp_path, lambda model: FAILS)
    checker.admits = lambda dialect, graph: False
    assert checker.submit(*parse(chain("Sin")), Settings()).result().outcome is Outcome.INVALID
    assert not checker.judge.cases


def test_a_verdict_under_the_key_of_the_first_release_is_found(tmp_path):
    dialect, graph = parse(chain("Sin"))
    written = dialect.write(graph, tmp_path / "old", STORE).path.read_bytes()
    key = hashlib.sha256(written + array_digest(graph.sources["t0"].array).encode()).hexdigest()[:32]
    file = io.BytesIO()
    Journal(file).add(f"{key}.0", Settings(), FAILS, spent=True)
    checker = real_checker(tmp_path, lambda model: PASSES, journal=Journal(io.BytesIO(file.getvalue())))
    assert checker.submit(dialect, graph, Settings()).result() == FAILS
