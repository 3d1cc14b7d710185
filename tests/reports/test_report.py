import json

import pytest
from in_process import cli, refusal
from made_up_results import HOSTILE, result, saved
from markdown_it import MarkdownIt
from support import nnrepro

from nnrepro.cli.report import leave_page
from nnrepro.core.text import one_line
from nnrepro.entries.matrix import matrix


def test_regressions_come_first_also_across_files(tmp_path):
    old = saved(tmp_path / "old.json", *(result(name, release="1.9") for name in "abcd"))
    new = [
        result("a", release="1.10"),
        result("b", "error", release="1.10"),
        result("c", "crash", "new", release="1.10"),
    ]
    done = cli("report", saved(tmp_path / "new.json", *new), old)
    lines = [line.split() for line in done.stdout.splitlines()]
    assert done.returncode == 0 and lines[1] == ["1.9", "1.10"]
    assert lines[3:7] == [
        ["c", "pass", "NEW", "crash"],
        ["b", "pass", "REGRESSED", "error"],
        ["a", "pass", "pass"],
        ["d", "pass", "-"],
    ]
    assert "- REGRESSED b on tvm 1.10: it passes on 1.9" in done.stdout


@pytest.mark.parametrize(
    ("older", "newer", "shown"),
    [
        ("pass", "unsupported", "REGRESSED unsupported"),
        ("compiled", "error", "REGRESSED error"),
        ("compiled", "mismatch", "mismatch"),
        ("pass", "compiled", "compiled"),
        ("error", "pass", "pass"),
        ("error", "crash", "crash"),
        (None, "error", "error"),
    ],
)
def test_what_counts_as_worse_than_an_older_release(older, newer, shown):
    assert matrix([result("a", newer, release="2"), result("a", older, release="1")])[1][2] == shown


def test_another_compiler_or_build_is_no_older_release():
    others = [result("a", compiler="tvm:fuse=true", release="1"), result("a", release="2+cpu")]
    assert matrix([*others, result("a", "error", release="2+cu12")])[1] == ["a", "pass", "error", "pass"]


def test_files_that_disagree_are_noted(tmp_path):
    done = cli("report", saved(tmp_path / "1.json", result("a", "error")), saved(tmp_path / "2.json", result("a")))
    assert "disagree on 1 result, such as a on tvm 1.0" in done.stderr and "error" not in done.stdout


def hostile(path, source):
    texts = dict.fromkeys(("compiler", "release", "reason", "message", "title"), HOSTILE)
    return saved(path, result(HOSTILE, "error", "new", source=source, **texts))


def test_the_terminal_gets_no_control_characters(tmp_path):
    lines = cli("report", hostile(tmp_path / "r.json", None)).stdout.split("\n")
    assert len(lines) == 9 and all(line.isprintable() for line in lines) and "window.hacked" in lines[3]


@pytest.mark.parametrize(
    ("source", "links"),
    [
        ("javascript:alert(1)", []),
        ("https://example.org/a\n<b>", []),
        ("https://example.org/a)|<b>`?c=1#d", ["https://example.org/a%29%7C%3Cb%3E%60?c=1#d"]),
    ],
)
def test_markdown_shows_text_as_text(tmp_path, source, links):
    text = cli("report", hostile(tmp_path / "r.json", source), "--format", "markdown").stdout
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    cells = [block.children for block in blocks if block.type == "inline"]
    shown = ["".join(token.content for token in cell) for cell in cells]
    assert shown[:4] == ["entry", f"{one_line(HOSTILE)} {one_line(HOSTILE)}", one_line(HOSTILE), "NEW error"]
    assert len(shown) == 6 and shown[4].startswith(f"NEW {one_line(HOSTILE)} on ")
    tokens = [token for cell in cells for token in cell]
    assert {token.type for token in tokens} <= {"text", "strong_open", "strong_close", "link_open", "link_close"}
    assert [token.attrs["href"] for token in tokens if token.type == "link_open"] == links


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ('{"format": 1, "results": [', "is damaged"),
        ("[" * 100_000, "is damaged"),
        ("[]", "'format' is missing"),
        ('{"format": 99, "results": []}', "upgrade nnrepro"),
        ('{"format": 1, "results": []}', "holds no results"),
        ('{"format": 1, "results": [{"entry": "a"}]}', "'results[0].compiler' is missing"),
        ('{"format": 1, "ops_after": 1}', "takes its folder"),
    ],
    ids=range(8),
)
def test_a_bad_results_file_is_refused(tmp_path, content, words):
    (tmp_path / "r.json").write_text(content)
    assert words in refusal("report", tmp_path / "r.json", "-o", tmp_path / "r.html")
    assert not (tmp_path / "r.html").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_saved_on_windows_read_the_same(tmp_path, encoding):
    clean = saved(tmp_path / "r.json", result("café"))
    (tmp_path / "w.json").write_text(clean.read_text(), encoding=encoding, newline="\r\n")
    assert cli("report", tmp_path / "w.json").stdout == cli("report", clean).stdout != ""


@pytest.mark.parametrize(("name", "start"), [("r.md", "| entry"), ("r.HTML", "<!doctype"), ("r.txt", "entry")])
def test_only_a_report_is_overwritten(tmp_path, name, start):
    results, output = saved(tmp_path / "r.json", result("a")), tmp_path / name
    assert [cli("report", results, "-o", output).returncode for _ in range(2)] == [0, 0]
    assert output.read_text().startswith(start)
    output.write_text(mine := "My notes\n" * 30 + output.read_text())
    assert "not overwritten" in refusal("report", results, "-o", output) and output.read_text() == mine
    assert "not overwritten" in refusal("report", results, "-o", results)


def test_a_folder_that_is_no_reduction_is_refused(tmp_path):
    assert "has no result.json" in refusal("report", tmp_path)
    (tmp_path / "result.json").write_text(json.dumps({"format": 99}))
    assert "upgrade nnrepro" in refusal("report", tmp_path)


def test_a_page_that_cannot_be_written_is_only_a_note(tmp_path, capsys):
    leave_page(tmp_path)
    assert "report.html could not be written" in capsys.readouterr().err


def test_a_name_that_the_locale_cannot_spell(tmp_path):
    done = nnrepro("report", saved(tmp_path / "r.json", result("café")), env={"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and "caf\\xe9" in done.stdout
