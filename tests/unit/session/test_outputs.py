"""Writing a file keeps each earlier version, and a failed write leaves the old one."""

import os
from pathlib import Path

import pytest

from rocmtune.core.errors import InputError
from rocmtune.core.io import files
from rocmtune.core.session.outputs import save


def contents(pattern="*"):
    return {
        path.name: path.read_text(errors="replace")
        for path in Path().glob(pattern)
        if path.is_file()
    }


def test_each_earlier_version_gets_a_number_of_its_own_and_an_empty_file_none():
    Path("a").touch(mode=0o600)
    for text in ("one", "two", "three"):
        save(Path("a"), text)
    assert contents() == {"a": "three", "a.1.bak": "one", "a.2.bak": "two"}
    assert Path("a").stat().st_mode & 0o777 == 0o600


def test_a_link_stays_and_the_file_behind_it_is_kept():
    Path("real").write_text("mine")
    Path("link").symlink_to("real")
    save(Path("link"), "new")
    assert Path("link").is_symlink()
    assert contents() == {"link": "new", "real": "new", "real.1.bak": "mine"}


def test_a_failed_write_leaves_the_old_file_and_no_draft(monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    Path("best.csv").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(InputError, match="No space left"):
        save(Path("best.csv"), "new")
    assert os.listdir() == ["best.csv"] and contents() == {"best.csv": "old"}  # noqa: PTH208


def test_a_folder_is_left_alone_with_its_additions_or_kept_whole():
    def write(text):
        with files.drafting(Path("out")) as draft:
            draft.mkdir()
            (draft / "serve.sh").write_text(text)
            return files.save_folder(draft, Path("out"))

    Path("out").mkdir()
    assert write("one") == []
    Path("out/notes").write_text("mine")
    assert write("one") == [] and contents("out/*") == {"serve.sh": "one", "notes": "mine"}
    assert "out.1.bak" in write("two")[0]
    assert contents("out/*") == {"serve.sh": "two"}
    assert contents("out.1.bak/*") == {"serve.sh": "one", "notes": "mine"}
