"""Writes `issue.md`. Nothing is ever posted."""

import contextlib
import platform
import re
from dataclasses import dataclass, field, replace

from packaging.version import Version

from nnrepro.corpus.entry import public_release
from nnrepro.corpus.expectations import hardware
from nnrepro.reports.bundle.case import Case
from nnrepro.reports.bundle.environment import Environment
from nnrepro.reports.bundle.forms import FORMS, PLAIN
from nnrepro.reports.bundle.privacy import Scrubber
from nnrepro.reports.bundle.script import Parts
from nnrepro.reports.tables import escaped, web_link
from nnrepro.text import one_line, printable
from nnrepro.verdict import Outcome

MOST_SCRIPT, MOST_MLIR, MOST_LOG, MOST_CONDITIONS = 30_000, 4000, 6000, 20
"""Together well under the 65,536 characters that GitHub takes."""
LOG_LINES = 20
"""From each end."""

_DOES = {
    Outcome.ERROR: "fails on",
    Outcome.CRASH: "crashes on",
    Outcome.TIMEOUT: "does not finish on",
    Outcome.MEMORY: "runs out of memory on",
    Outcome.MISMATCH: "gives a wrong result for",
    Outcome.FALLBACK: "does not compile",
    Outcome.UNSUPPORTED: "does not support",
}
_FIXED = {
    "yours": "<!-- For you to fill in. -->",
    "triage": "* needs-triage",
    "api": "Python",
    "device": "CPU",
    "workload": "Inference",
    "model": "The small model in the script below.",
    "checklist": "- [ ] This is a report, not a question.\n- [ ] I looked in the documentation and in open issues.\n"
    "- [ ] The code and data that reproduce it are here.",
}


@dataclass
class Evidence:
    """What came of writing and running the script."""

    parts: Parts
    script: str
    environment: Environment
    log: str = ""
    mlir: str = ""
    backends: dict[str, bool] = field(default_factory=dict)
    """Whether the script passes with each of `torch.compile`'s simpler backends."""


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{printable(text).strip()}\n{fence}"


def _inline(text: object, limit: int = 300) -> str:
    return escaped(one_line(text, limit))


def trimmed(log: str) -> str:
    lines = [line[:400] for line in printable(log).splitlines() if line.strip(" ^~")]
    if len(lines) > 2 * LOG_LINES + 1:
        lines[LOG_LINES:-LOG_LINES] = [f"[{len(lines) - 2 * LOG_LINES} lines left out]"]
    text = "\n".join(lines)
    return text if len(text) <= MOST_LOG else f"{text[: MOST_LOG // 2]}\n[...]\n{text[-MOST_LOG // 2 :]}"


def _ops(parts: Parts) -> str:
    forward = parts.shown.partition("def forward")[2].partition("\ndef ")[0]
    pattern = r"\bnn\.(?!Module|Parameter|functional)(\w+)\(|\.(\w+)\(" if forward else r"^[^=\n]* = ([A-Z]\w*)()"
    text = (
        " ".join(re.findall(r"nn\.\w+\(", parts.shown)) + re.sub(r"self\.\w+", "", forward) if forward else parts.shown
    )
    names = dict.fromkeys("".join(found) for found in re.findall(pattern, text, re.M))
    return ", ".join([name for name in names if name != "Constant"][:5]) or "a small model"


def _title(case: Case, parts: Parts) -> str:
    was_written = not re.search(r"\b\w+ at (import|compile|run|compare)\b", case.record.title)
    if case.is_the_entrys_own and was_written:
        return one_line(case.record.title, 200)
    said = case.verdict.message if case.verdict and case.outcome is not Outcome.TIMEOUT else ""
    if said.startswith("wrong values"):  # which numbers are wrong says less than what it takes
        telling = [text for text in case.record.conditions if case.is_the_entrys_own and "first op" not in text]
        said = telling[0].partition(": ")[2] if telling else ""
    said = re.sub(
        r"^.*\[ONNXRuntimeError\] : \d+ : \w+ : |(Exception from|Check '.*?' failed at) \S+|\S*/\S+",
        "",
        one_line(said, 2000),
    )
    return one_line(f"{case.compiler.name} {_DOES[case.outcome]} {_ops(parts)}" + (f": {said}" if said else ""), 140)


def _summary(case: Case) -> str:
    subject = _inline(f"{case.compiler} {case.release}")
    if case.verdict is None:
        how = "measured earlier" if case.known[0].evidence == "measured" else "taken from an earlier report"
        said = "\n".join(case.known[0].signature)
        return (
            f"**Not verified:** {_inline(case.compiler.name)} could not be run where this was written, so the script "
            f"has not been run. The failure is {how}: {subject} {_DOES[case.outcome]} the model below."
        ) + (f"\n\n{_fenced(one_line(said, 1000))}" if said else "")
    text = f"{subject} {_DOES[case.outcome]} the model below" + ", in some runs" * case.is_flaky
    return f"{text}:\n\n{_fenced(one_line(case.verdict.message, 1000))}"


def _listed(releases: list[str]) -> str:
    return _inline(", ".join(sorted(set(releases), key=lambda release: Version(public_release(release)))))


def _releases(case: Case) -> str:
    now = public_release(case.release)
    failing = [release for f in case.known if f.outcome is case.outcome for release in f.measured_on]
    failing += [now] * bool(case.verdict)
    passing = [r for r in case.record.passes.get(str(case.compiler), []) if r not in failing and not case.twin]
    parts = [f"Fails on {_listed(failing)}." if failing else ""]
    parts.append(f"Passes on {_listed(passing)}." if passing else "No release is known to pass.")
    return "**Releases.** " + " ".join(filter(None, parts))


def _system() -> str:
    with contextlib.suppress(OSError):
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    return f"{platform.system()} {platform.mac_ver()[0]}".strip()


def _facts(case: Case, evidence: Evidence) -> dict[str, str]:
    parts, packages, is_own = evidence.parts, evidence.environment.packages, case.is_the_entrys_own
    conditions = [f"- {_inline(text)}" for text in case.record.conditions[:MOST_CONDITIONS] if is_own]
    agreeing = ", ".join(f"{_inline(name)} {_listed(releases)}" for name, releases in case.agreeing.items())
    backends = ", ".join(f"`{name}` {'passes' if ok else 'fails too'}" for name, ok in evidence.backends.items())
    link = web_link(case.record.source) if is_own else None
    machine = [f"Python {evidence.environment.python}", _system(), hardware()] if case.verdict else []
    reference = "eager PyTorch" if parts.kind == "torch" else "the ONNX reference"
    script = _fenced(evidence.script, "python")
    is_whole = not parts.beside and len(script) <= MOST_SCRIPT
    where = (
        "this script, which is also in the attached `repro.zip`"
        if is_whole
        else "`repro.py` from the attached `repro.zip`"
    )
    ran = " It was run in a fresh process, and failed as described." * bool(case.verdict)
    stage = case.verdict.stage if case.verdict else "compile"
    return _FIXED | {
        "summary": _summary(case),
        "precision": parts.precision_note,
        "conditions": "\n".join(["**What it takes**\n", *conditions]) if conditions else "",
        "releases": _releases(case),
        "agreeing": f"**Compilers that get it right.** {agreeing[:3000]}." if agreeing else "",
        "backends": f"**Other backends of `torch.compile`.** {backends}." if backends else "",
        "source": f"Rebuilt from an earlier report: <{link[:500]}>" if link else "",
        "expected": f"The model compiles, and its results agree with {reference}.",
        "steps": f"Run {where}. It exits 0 once the bug is fixed.{ran}",
        "script": script if len(script) <= MOST_SCRIPT else "",
        "mlir": "The input to `iree-compile`, whose flags are in the script, is `model.mlir` in the archive."
        + (f"\n\n{_fenced(evidence.mlir, 'mlir')}" if len(evidence.mlir) <= MOST_MLIR else "")
        if evidence.mlir
        else "",
        "log": _fenced(trimmed(evidence.log)) if evidence.log.strip() else "",
        "environment": _fenced("\n".join([*(f"{name} {version}" for name, version in packages.items()), *machine])),
        "release": _inline(case.release),
        "system": platform.system(),
        "os": _inline(_system()),
        "architecture": {"x86_64": "X64", "aarch64": "ARM64"}.get(platform.machine(), platform.machine().upper()),
        "installation": "Built from Source" if Version(public_release(case.release)).dev else "Released Package",
        "provider": _inline(dict(case.compiler.options).get("provider", "")).replace("cpu", "Default CPU"),
        "framework": "PyTorch" if parts.kind == "torch" else "ONNX",
        "component": {"import": "Frontends", "run": "Runtime"}.get(stage, "Compiler"),
    }


def issue_text(case: Case, evidence: Evidence, scrub: Scrubber) -> str:
    # Before anything is escaped or cut short, which would hide a name from the scrubber.
    said = {"title": scrub(case.record.title), "conditions": list(map(scrub, case.record.conditions))}
    verdict = case.verdict and replace(case.verdict, message=scrub(case.verdict.message))
    case = replace(case, record=case.record.model_copy(update=said), verdict=verdict)
    form, facts = FORMS.get(case.compiler.name, PLAIN), _facts(case, evidence)
    facts["summary"] = scrub(facts["summary"])  # an option may hold a path
    where = f" at https://github.com/{form.repository}/issues" if form.repository else ""
    lines = [f"<!-- File it yourself{where}: the next line is the title. Attach repro.zip. -->"]
    lines.append(f"# {form.prefix}{escaped(_title(case, evidence.parts))}")
    for heading, names in form.sections.items():
        lines += [f"### {heading}", *([facts[name] for name in names.split() if facts[name]] or [_FIXED["yours"]])]
    return "\n\n".join(lines) + "\n"
