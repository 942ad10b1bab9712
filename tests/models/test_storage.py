"""The folder of a saved model, on a local disk, through Hadoop's interface and through Spark's jobs alone."""

import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spark_uplift.errors import InputError
from spark_uplift.models import storage
from spark_uplift.models.storage import read_saved, write_saved
from spark_uplift.tables.stores import drafts

METADATA = {"class": "spark_uplift.estimators.UpliftTreeModel", "spark_uplift": {"format_version": 1}}
OLD, NEW = b"old" * 400, b"new" * 500


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(storage, "_CHUNK_BYTES", 500)


@pytest.fixture(
    params=[
        "local",
        "no exchange",
        pytest.param("hadoop", marks=pytest.mark.spark),
        pytest.param("jobs", marks=pytest.mark.spark),
    ]
)
def store(request, tmp_path, monkeypatch):
    """The session, and the name by which it knows `tmp_path`."""
    if request.param == "no exchange":
        monkeypatch.setattr(drafts, "_exchange", lambda *_: False)
    if request.param == "hadoop":
        return request.getfixturevalue("spark"), request.getfixturevalue("mounted")
    if request.param == "jobs":
        monkeypatch.setattr(storage, "_locate", lambda name, _: (None, name))
        return request.getfixturevalue("spark"), str(tmp_path)
    return None, str(tmp_path)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_model_is_replaced_only_when_asked(store, tmp_path):
    spark, path = store[0], f"{store[1]}/data"
    write_saved(path, METADATA, OLD, False, spark)
    with pytest.raises(InputError, match=r"already exists.*overwrite"):
        write_saved(path, METADATA, NEW, False, spark)
    assert read_saved(path, spark)[1] == OLD
    write_saved(path, METADATA | {"uid": "a"}, NEW, True, spark)
    for metadata, data in (read_saved(path, spark), read_saved(tmp_path / "data")):
        assert (metadata["uid"], metadata["spark_uplift"]["format_version"], data) == ("a", 1, NEW)
    assert os.listdir(tmp_path) == ["data"] and not list(tmp_path.glob("data/spare/*/part-*"))


@pytest.mark.parametrize(
    "files",
    [
        {"thesis.docx": "x"},
        {"v1/metadata/part-0": json.dumps(METADATA)},
        {"data/part-0.parquet": "x"},
        {"metadata/part-0": '{"class": "org.apache.spark.ml.Other"}', "data/part-0": "x"},
        {"metadata/part-0": json.dumps(METADATA), "notes.md": "x"},
    ],
    ids=["documents", "other models", "a table", "another library's model", "a model with notes"],
)
def test_overwrite_replaces_nothing_but_a_model(store, tmp_path, files):
    for name, text in files.items():
        (tmp_path / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "models" / name).write_text(text)
    before = files_in(tmp_path)
    with pytest.raises(InputError, match=r"is not a (saved|spark-uplift) model"):
        write_saved(f"{store[1]}/models", METADATA, NEW, True, store[0])
    assert files_in(tmp_path) == before


def test_a_failed_first_save_does_not_block_the_retry(store, tmp_path, monkeypatch):
    (spark, folder), write = store, storage._write

    def on_a_full_disk(*arguments):
        write(*arguments)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(storage, "_write", on_a_full_disk)
        patch.setattr(storage, "_ATTEMPTS", 1)
        write_saved(f"{folder}/new/model", METADATA, OLD, False, spark)
    assert not list(tmp_path.rglob("part-*")) and (spark or not os.listdir(tmp_path))
    write_saved(f"{folder}/new/model", METADATA, NEW, False, spark)
    assert read_saved(f"{folder}/new/model", spark)[1] == NEW


def test_writers_that_race_leave_one_whole_model(store, tmp_path):
    spark, path = store[0], f"{store[1]}/model"
    write_saved(path, METADATA, OLD, False, spark)

    def write(data):
        with suppress(*((Exception,) if spark else ())):  # Without a lock, the loser may be told so.
            write_saved(path, METADATA, data, True, spark)
            return data

    with ThreadPoolExecutor(2) as pool:
        for turn in range(2 if spark else 100):
            written = list(pool.map(write, [OLD + bytes([turn]), NEW + bytes([turn])]))
            assert read_saved(tmp_path / "model")[1] in filter(None, written)
    assert os.listdir(tmp_path) == ["model"]


def test_where_nothing_can_be_renamed_an_overwrite_cut_short_leaves_the_new_model(
    spark, tmp_path, monkeypatch
):
    monkeypatch.setattr(storage, "_locate", lambda name, _: (None, name))
    path, write = str(tmp_path / "model"), storage._write
    write_saved(path, METADATA, OLD, False, spark)

    def dying(folder, *contents):
        if folder == path:
            shutil.rmtree(f"{path}/data", ignore_errors=True)
            raise KeyboardInterrupt
        write(folder, *contents)

    monkeypatch.setattr(storage, "_write", dying)
    for data in (NEW, b"newer"):
        with pytest.raises(KeyboardInterrupt):
            write_saved(path, METADATA, data, True, spark)
        assert read_saved(path, spark)[1] == NEW


def test_a_model_left_in_the_spare_folder_opens_and_can_be_replaced(tmp_path):
    write_saved(tmp_path / "model" / storage.SPARE, METADATA, OLD, False)
    assert read_saved(tmp_path / "model")[1] == OLD
    write_saved(tmp_path / "model", METADATA, NEW, True)
    assert sorted(os.listdir(tmp_path / "model")) == ["data", "metadata"]


def test_chunks_may_lie_in_any_order(tmp_path):
    write_saved(tmp_path, METADATA, NEW + OLD, True)
    (part,) = Path(tmp_path, "data").iterdir()
    pq.write_table(pa.Table.from_pylist(pq.read_table(part).to_pylist()[::-1]), part)
    assert read_saved(tmp_path)[1] == NEW + OLD


def test_an_estimator_has_no_data(tmp_path):
    metadata = {"class": "spark_uplift.estimators.UpliftTree", "paramMap": {}}
    write_saved(tmp_path / "tree", metadata, None, False)
    assert read_saved(tmp_path / "tree") == (metadata, None)


def test_what_is_missing_or_altered_is_named(tmp_path):
    with pytest.raises(InputError, match="There is no saved model"):
        read_saved(tmp_path)
    write_saved(tmp_path / "other", METADATA, NEW, False)
    write_saved(tmp_path / "model", METADATA, OLD, False)
    shutil.copytree(tmp_path / "other/data", tmp_path / "model/data", dirs_exist_ok=True)
    with pytest.raises(InputError, match=r"damaged.*checksum"):
        read_saved(tmp_path / "model")
    shutil.rmtree(tmp_path / "model/data")
    with pytest.raises(InputError, match="damaged"):
        read_saved(tmp_path / "model")
    with pytest.raises(InputError, match="Start a Spark session"):
        read_saved("hdfs://cluster/model")
