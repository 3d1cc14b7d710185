import json
import zipfile

import pytest
from support import RELU, ROOT, nnrepro, write_onnx

from nnrepro.commands.bisecting import bisect
from nnrepro.core.errors import InputError, NothingToReduce
from nnrepro.core.verdict import Outcome, Signature, Stage, Verdict
from nnrepro.entries.results import Result, write_results
from nnrepro.reports.text.changes import changes


def result(seen, entry="a"):
    outcome = seen.split()[0] if seen else None
    stage = "compare" if outcome == "mismatch" else "compile"
    return Result(entry=entry, compiler="c", release="1", status="passed", outcome=outcome, stage=stage, signature=seen)


@pytest.mark.parametrize(
    ("old", "new", "group"),
    [
        ("pass", "pass", None),
        ("pass", "error A", "regressed"),
        ("pass", "unsupported", "regressed"),
        ("compiled", "fallback", "regressed"),
        ("error A", "error B", "changed"),
        ("error A", "error A", "still failing"),
        ("error A", "compiled", "fixed"),
        ("mismatch", "compiled", "not comparable"),
        ("error A", "", "not comparable"),
    ],
)
def test_groups_of_a_diff(old, new, group):
    assert [change.group for change in changes([result(old)], [result(new)])] == [group] * bool(group)


def test_diff_exits_1_on_a_regression_and_2_on_a_bad_file(tmp_path):
    write_results(tmp_path / "old.json", [result("pass")])
    write_results(tmp_path / "new.json", [result("crash")])
    write_results(tmp_path / "other.json", [result("pass", "b")])
    (tmp_path / "newer.json").write_text('{"format": 99}')
    (tmp_path / "cut.json").write_text('{"format": 1, "res')
    codes = [
        nnrepro("diff", "old.json", f"{name}.json", cwd=tmp_path).returncode
        for name in ("new", "old", "other", "newer", "cut")
    ]
    assert codes == [1, 0, 2, 2, 2]


def bisected(history):
    """One letter a release: Pass, Error, Crash, or Missing."""

    def check(release):
        if history[int(release)] == "M":
            raise InputError("it does not install")
        return Verdict(
            Signature({"P": Outcome.PASS, "E": Outcome.ERROR, "C": Outcome.CRASH}[history[int(release)]], Stage.RUN)
        )

    found = bisect([str(number) for number in range(len(history))], check, lambda note: None)
    return found.last_old, found.first_new, list(found.skipped)


def test_bisection_skips_releases_that_give_no_answer():
    assert bisected("PPPPPEE") == ("4", "5", [])
    assert bisected("EEMMEPP") == ("4", "5", [])
    assert bisected("PPMCEEE") == ("1", "4", ["2", "3"])
    with pytest.raises(NothingToReduce):
        bisected("PEP")


@pytest.mark.slow
def test_releases_are_installed_and_bisected(tmp_path):
    """The wheels are of a stand-in compiler, which breaks in 1.2."""
    for release in ("1.0", "1.1", "1.2", "1.3"):
        with zipfile.ZipFile(tmp_path / f"standin-{release}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("standin.py", f"def compile():\n    assert {release} < 1.2\n")
            info = f"standin-{release}.dist-info"
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: standin\nVersion: {release}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
    runner = (
        (ROOT / "examples/my_runner.py").read_text().replace('distribution="onnxruntime"', 'distribution="standin"')
    )
    (tmp_path / "runner.py").write_text(runner.replace('stage("compile")', '__import__("standin").compile()'))
    (tmp_path / "uv.toml").write_text(f"no-index = true\nfind-links = [{json.dumps(str(tmp_path))}]\n")
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    model = write_onnx(tmp_path, RELU)
    done = nnrepro("bisect", model, "-c", "runner.py", "--old", "1.0", "--new", "1.3", "--json", cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    assert [json.loads(done.stdout)[key] for key in ("last_old", "first_new")] == ["1.1", "1.2"]
    cached = nnrepro("check", model, "-c", "runner.py==1.1", cwd=tmp_path, env=env)
    assert (cached.stdout.splitlines()[0], cached.stderr) == ("pass on acme 1.1", "")
    missing = nnrepro("check", model, "-c", "runner.py==9", cwd=tmp_path, env=env)
    assert missing.returncode == 2 and "does not install" in missing.stderr
