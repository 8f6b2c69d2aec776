"""One writer for a folder, and nothing of the user's replaced unasked."""

import errno
import multiprocessing
import os
from pathlib import Path

import numpy as np
import pytest

import sslnb
from sslnb.results import exports, storage
from sslnb.runtime.locks import BusyError


def features_of(writer):
    "Every part of these says who wrote it."
    paths = [f"/{writer}/{row}.png" for row in range(50)]
    return sslnb.Features.from_arrays({"a": np.full((50, 4), writer), "b": np.full((50, 2), writer)}, paths=paths)


def writer_of(features):
    (writer,) = {*np.unique(features["a"]), *np.unique(features["b"]), *(int(path[1]) for path in features.paths)}
    return writer


def race(writer, folders, start, outcomes):
    features = features_of(writer)
    for folder in folders:
        start.wait()
        try:
            outcomes.put("stored" if writer_of(features.save(folder)) == writer else "mixed")
        except BusyError:
            outcomes.put("refused")
        except Exception as error:
            outcomes.put(repr(error))


@pytest.mark.slow
def test_two_writers_leave_one_whole_result(tmp_path):
    folders = [tmp_path / str(number) for number in range(int(os.environ.get("SSLNB_RACES", 60)))]
    for folder in folders[::2]:
        features_of(0).save(folder)
    context = multiprocessing.get_context("spawn")
    start, outcomes = context.Barrier(3), context.Queue()
    for writer in (1, 2):
        context.Process(target=race, args=(writer, folders, start, outcomes), daemon=True).start()
    refused = 0
    for number, folder in enumerate(folders):
        start.wait(60)
        while number % 2 == 0 and outcomes.empty():  # a reader meanwhile gets the old one or a new one
            writer_of(sslnb.Features(folder))
        both = sorted(outcomes.get(timeout=60) for _ in range(2))
        assert both in (["refused", "stored"], ["stored", "stored"]) and writer_of(sslnb.Features(folder)) in (1, 2)
        kept = [writer_of(sslnb.Features(each)) for each in (folder, *folder.glob("replaced-*"))]
        assert len(set(kept)) == both.count("stored") + (number % 2 == 0)
        refused += "refused" in both
    assert refused


def test_a_write_that_is_cut_short_anywhere_leaves_a_whole_result_and_loses_none(monkeypatch):
    replace = Path.replace
    for last in range(100):
        folder, calls = Path(f"out{last}"), iter(range(last, -1000, -1))

        def dying(self, target, calls=calls):
            if next(calls) <= 0:
                raise KeyboardInterrupt
            return replace(self, target)

        features_of(0).save(folder)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", dying)
            try:
                features_of(1).save(folder)
                break
            except KeyboardInterrupt:
                pass
        shown = writer_of(sslnb.Features(folder))
        features_of(2).save(folder)
        assert {writer_of(sslnb.Features(each)) for each in (folder, *folder.glob("replaced-*"))} == {0, shown, 2}
    assert last > 8


@pytest.fixture
def clusters(shapes):
    paths = sslnb.open_images(shapes).paths[:4]
    return sslnb.Clusters.in_memory({"assignments": np.array([0, 1, 0, 1])}, paths=paths)


def test_a_csv_replaces_only_what_sslnb_wrote(clusters):
    file = Path("labels.csv")
    file.write_text("path,label\nmine.png,cat\n")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        clusters.to_csv(file)
    assert "mine.png" in file.read_text() and list(Path().iterdir()) == [file]
    clusters.to_csv(file, overwrite=True)
    assert len(clusters[:2].to_csv(file).read_text().splitlines()) == 3
    file.write_text(file.read_text().replace(",0,", ",corrected,"))
    with pytest.raises(FileExistsError):
        clusters.to_csv(file)
    with pytest.raises(FileExistsError, match="not a score"):
        sslnb.Score(1, 1, {}).save(file)
    assert "corrected" in file.read_text()


@pytest.mark.parametrize("export", ["save_as_dataset", "save_as_links"])
def test_a_full_disk_leaves_the_earlier_export(clusters, monkeypatch, export):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    getattr(clusters, export)("out")
    monkeypatch.setattr(exports, "save_array", full)
    monkeypatch.setattr(Path, "symlink_to", full)
    with pytest.raises(OSError, match="No space"):
        getattr(clusters[:2], export)("out")
    assert len(sslnb.open_images("out")) == 4


def test_a_name_that_is_not_utf_8_is_refused_in_a_csv_and_kept_in_a_file_list(clusters):
    name = os.fsdecode(b"caf\xe9.png")
    Path(name).write_bytes(Path(clusters.paths[0]).read_bytes())
    odd = sslnb.Clusters.in_memory({"assignments": np.arange(2)}, paths=[name, clusters.paths[1]])
    with pytest.raises(ValueError, match=r"caf.*not UTF-8.*save_as_dataset"):
        odd.to_csv("odd.csv")
    assert not Path("odd.csv").exists() and Path(sslnb.open_images(odd.save_as_dataset("odd")).paths[0]).name == name


def test_a_refused_folder_is_left_untouched(clusters):
    Path("mine").mkdir()
    Path("mine/thesis.tex").touch()
    with pytest.raises(FileExistsError):
        clusters.save("mine")
    assert os.listdir("mine") == ["thesis.tex"] and storage.stored_kind(Path("mine")) is None  # noqa: PTH208
