"""Traces give the same report in whatever way they were fetched from their hosts."""

import gzip
import shutil

import numpy as np
import pytest

from deep_ep.tracing import format, ring
from tests.tracing.reports import findings, report, simulate
from tests.tracing.test_report import RECORD, refusal


def in_a_folder_for_each_host(paths):
    for rank, path in enumerate(paths):
        (folder := path.parent / f"host{rank}/tmp/traces").mkdir(parents=True)
        path.rename(folder / "same name.trace")


def through_links(paths):
    folder = paths[0].parent
    (elsewhere := folder.with_name("elsewhere")).mkdir()
    paths[0].rename(elsewhere / "0.trace")
    (folder / "host0").symlink_to(elsewhere)
    (folder / "circle").symlink_to(folder)
    (folder / "broken").symlink_to("nowhere")


def gzipped(paths):
    for path, suffix in zip(paths, [".gz", ".GZ", ".Gz"], strict=False):
        path.with_name(path.name.upper() + suffix).write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()


def through_a_mac(paths):
    (paths[0].parent / "__MACOSX").mkdir()
    for name in (".DS_Store", "._group0.trace", "__MACOSX/._group1.trace.gz"):
        (paths[0].parent / name).write_bytes(b"\x00\x05\x16\x07")


def with_early_copies(paths):
    for path, name in zip(paths, ["a", "z", ".group2.trace.Xy12"], strict=False):
        path.with_name(name).write_bytes(path.read_bytes()[: -30 * RECORD - 5])
    gzipped(paths[:1])  # The full copy is the smaller file.


def with_a_copy_made_during_the_last_call(paths):
    """It has the same size as the full file, and shows a hang."""
    data = paths[0].read_bytes()
    last = np.frombuffer(data[-2 * RECORD : -RECORD], ring.record_type(4)).copy()
    last["end_ns"] = 0
    paths[0].with_name("a").write_bytes(data[: -2 * RECORD] + last.tobytes() + format.marker(4, format.STALLED, 5).data)


def beside_their_archives(paths):
    for kind in ("tar", "gztar", "zip"):
        shutil.move(shutil.make_archive(paths[0].parent.with_name("all"), kind, paths[0].parent), paths[0].parent)


@pytest.mark.parametrize(
    ("fetch", "warnings", "words"),
    [
        (in_a_folder_for_each_host, 0, ""),
        (through_links, 0, ""),
        (gzipped, 0, ""),
        (through_a_mac, 0, ""),
        (with_early_copies, 3, "it is a copy of"),
        (with_a_copy_made_during_the_last_call, 1, "a: it is a copy of group0.trace"),
        (beside_their_archives, 3, "it is an archive"),
    ],
)
def test_the_report_is_the_same(tmp_path, fetch, warnings, words):
    (folder := tmp_path / "traces").mkdir()
    paths = simulate(folder)
    expected = findings(folder)
    fetch(paths)
    lines = report(folder)[2].splitlines()
    assert findings(folder) == expected and len(lines) == warnings and all(words in line for line in lines)


def test_a_gzip_file_that_is_cut_short_loses_only_its_end(tmp_path):
    (path,) = simulate(tmp_path, ranks=1, late=0, calls=600)
    packed = gzip.compress(path.read_bytes())
    path.unlink()
    (cut := tmp_path / "cut.gz").write_bytes(packed[: len(packed) // 2])
    assert 200 < findings(tmp_path)["operations"]["cached dispatch"]["calls"] < 400
    assert "cut.gz: gzip cannot unpack all of it" in report(tmp_path)[2]
    for damaged in (packed[:20], packed[:10] + b"\xff" * 100, b"text"):
        cut.write_bytes(damaged)
        assert "cut.gz: gzip cannot unpack it" in refusal(tmp_path)


@pytest.mark.parametrize("name", ["all.tar", "all.TAR.GZ", "all.tgz", "all.zip", "rank0.trace.zst"])
def test_an_archive_alone_must_be_unpacked(tmp_path, name):
    (tmp_path / name).write_bytes(b"packed")
    assert "unpack it" in refusal(tmp_path) and "unpack it" in refusal(tmp_path / name)
