"""Files as people save them, read in one piece and in many."""

import io
import json
import signal
import subprocess
import sys
import time
from decimal import Decimal

import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from test_cli import command

import jaxgd
from jaxgd.cli import delimited, files, predicting

FRAME = oracle.frame(60)[["x", "region", "y"]].round(4)
EXPECTED = np.linalg.lstsq(np.c_[np.ones(60), FRAME.x, pd.get_dummies(FRAME.region, drop_first=True)], FRAME.y)[0]
CLEAN = FRAME.to_csv(index=False)


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(files, "LARGE_BYTES", 0)
        monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 170)
        monkeypatch.setattr(predicting, "BATCH_ROWS", 11)


def fitted(path, *words):
    result = command("fit", path, "--json", *words)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def with_notes(note, name="note"):
    return FRAME.assign(**{name: note}).to_csv(index=False)


TEXTS = {
    "mixed line ends": CLEAN.replace("\n", "\r\n", 20).replace("\neast", "\reast").replace("\n1.", "\r1."),
    "line break in the header": with_notes("a", "note\n(free text)"),
    "line breaks in cells": with_notes(['one\ntwo, "2"\n\n', "", "a"] * 20),
    "a stray quote": with_notes("a").replace(",a\n", ',5" disk\n', 3),
    "spaces before quotes": with_notes("a, b").replace(",", ", "),
    "a separator after each row": CLEAN.replace("\n", ",\n").replace("y,\n", "y\n"),
    "blank lines": CLEAN.replace("\n", "\n\n", 9).replace("\n1.", "\n  \n1.") + "\n" * 400,
    "no last line end": CLEAN.rstrip(),
    "aligned right": FRAME.to_string(index=False),
    "aligned with row labels": FRAME.to_string(),
    "aligned left": "".join("{:12}{:9}{:12}\n".format(*line.split(",")) for line in CLEAN.splitlines()),
    "single spaces with row labels": FRAME.to_csv(sep=" "),
    "names in capitals": CLEAN.replace("x,region,y", "X,Region,Y"),
    "a title like the target": "Y, by, region\n" + CLEAN,
    "cells like the target": with_notes("y").replace("x,region,y", "x,region,Y"),
}


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_fit_and_predict_every_row(text, tmp_path, any_size):
    path, model = tmp_path / "year=2026" / "a.csv", tmp_path / "m.json"
    path.parent.mkdir()
    path.write_bytes(text.encode())
    assert_allclose(fitted(path, "--formula", "y ~ x + region", "--out", model)["estimate"], EXPECTED)
    predicted = pd.read_csv(io.StringIO(command("predict", model, path, "--keep", "y").stdout))
    assert_allclose(predicted, np.c_[FRAME.y, jaxgd.load(model).predict(FRAME)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# a note\n" * 40 + CLEAN, "first 30 lines are searched"),
        (CLEAN + "1,east\n", "line 62 of"),
        (with_notes("a").replace(",a\n", ',"a\n', 1), "line 2 of"),
        (with_notes("a").replace(",a\n", ',"a\n', 2), "quote that is not closed"),
        (FRAME.to_string(index=False) + "\n  1.0        2.0\n", "has 2 cells"),
    ],
    ids=["late header", "short row", "open quote", "two open quotes", "gap among aligned cells"],
)
def test_what_cannot_be_read_is_named(text, message, tmp_path, any_size):
    (tmp_path / "a.csv").write_text(text)
    assert message in command("fit", tmp_path / "a.csv", "--target", "y").stderr


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_is_named_and_never_guessed(encoding, tmp_path, any_size):
    path, model = tmp_path / "a.csv", tmp_path / "m.json"
    path.write_bytes(CLEAN.replace("west", "wést").encode(encoding))
    assert "not text in UTF-8. Name its encoding, as in --encoding" in command("fit", path, "--target", "y").stderr
    assert "not text in ascii" in command("fit", path, "--target", "y", "--encoding", "ascii").stderr
    assert "not known" in command("fit", path, "--target", "y", "--encoding", "hex").stderr
    found = fitted(path, "--target", "y", "--encoding", encoding, "--out", model)
    assert found["names"][-1] == "region[T.wést]" and found["estimate"] == pytest.approx(EXPECTED)
    assert command("predict", model, path, "--encoding", encoding, "--keep", "region").stdout.count("wést") > 0


def test_names_that_differ_in_case_between_files_and_within_one(tmp_path):
    FRAME[:30].to_csv(tmp_path / "a.csv", index=False)
    FRAME[30:].rename(columns=str.upper).to_parquet(tmp_path / "b.parquet")
    assert_allclose(fitted(tmp_path / "*.*", "--target", "Y")["estimate"], EXPECTED)
    FRAME.assign(Y=-FRAME.y).to_csv(tmp_path / "a.csv", index=False)
    assert_allclose(fitted(tmp_path / "a.csv", "--target", "Y", "--drop", "y")["estimate"], -EXPECTED)


@pytest.mark.parametrize("writer", ["pandas", "polars"])
def test_parquet_keeps_the_order_of_categories(writer, tmp_path, any_size):
    regions, states = ["west", "south", "north", "east"], ["well", "ill"]
    frame = FRAME.assign(y=np.where(FRAME.y > 0.5, "ill", "well")).sort_values(["y", "region"], ignore_index=True)
    if writer == "pandas":
        kinds = {"region": pd.CategoricalDtype(regions), "y": pd.CategoricalDtype(states)}
        frame.astype(kinds).to_parquet(tmp_path / "a.parquet", row_group_size=7)
    else:
        table = pl.DataFrame(frame.to_dict("list")).cast({"region": pl.Enum(regions), "y": pl.Enum(states)})
        table.write_parquet(tmp_path / "a.parquet", row_group_size=7)
    found = fitted(tmp_path / "a.parquet", "--target", "y", "--loss", "logistic", "--out", tmp_path / "m.json")
    kept = command("predict", tmp_path / "m.json", tmp_path / "a.parquet", "--keep", "x").stdout
    assert_allclose(pd.read_csv(io.StringIO(kept)).x, frame.x)
    design = np.column_stack([frame.x, *(frame.region == each for each in regions[1:])])
    assert found["names"][2:] == [f"region[T.{each}]" for each in regions[1:]]
    assert_allclose(
        found["estimate"][1:], oracle.newton("logistic", design, np.where(frame.y == "ill", 1.0, 0))[0], atol=1e-6
    )


def test_parquet_indexes_durations_and_decimals(tmp_path, any_size):
    path = tmp_path / "region=x" / "a.parquet"
    path.parent.mkdir()
    FRAME.set_index(pd.Index(np.arange(60) ** 2 // 9, name="batch")).to_parquet(path)
    assert_allclose(fitted(path, "--target", "y")["estimate"], EXPECTED)
    assert_allclose(jaxgd.fit(pq.read_table(path, partitioning=None), "y").params, EXPECTED)
    assert fitted(path, "--formula", "y ~ batch")["names"] == ["Intercept", "batch"]
    FRAME.assign(wait=pd.to_timedelta(np.arange(60) % 7, "h")).to_parquet(path)
    assert "'wait' holds dates, times or durations" in command("fit", path, "--target", "y").stderr
    for kind in (pa.decimal128(38, 30), pa.decimal256(60, 40)):
        wide = pa.array([Decimal(str(value)) for value in FRAME.x], kind)
        pq.write_table(pa.table({"x": wide, "region": FRAME.region.tolist(), "y": FRAME.y}), path)
        assert_allclose(fitted(path, "--target", "y")["estimate"], EXPECTED)


def test_an_id_is_a_feature_only_when_asked_for(tmp_path, any_size):
    path = tmp_path / "a.csv"
    FRAME.assign(Id=np.arange(60)).to_csv(path, index=False)
    for words in (["--target", "y"], ["--formula", "y ~ ."]):
        assert "'Id' has a different whole number" in command("fit", path, *words).stderr
    for words in (["--target", "y", "--features", "Id"], ["--formula", "y ~ Id"]):
        assert_allclose(fitted(path, *words)["estimate"], np.polyfit(np.arange(60), FRAME.y, 1)[::-1])


def test_predict_names_a_row_outside_a_splines_range(tmp_path):
    jaxgd.fit_formula("y ~ bs(x, df=4)", FRAME).save(model := tmp_path / "m.json")
    (tmp_path / "a.csv").write_text("x\n0\n99\n0\n")
    assert "the value 99 at row 1" in command("predict", model, tmp_path / "a.csv").stderr
    lines = command("predict", model, tmp_path / "a.csv", "--unseen", "nan").stdout.split()[1:]
    assert_allclose(np.array(lines, float), jaxgd.load(model).predict({"x": [0]}) * [1, np.nan, 1])


STALLING = """
import pathlib, sys, time
from jaxgd.cli import app, predicting
predicting.BATCH_ROWS, predict, calls = 10, predicting._linear_predictor, []
def stall(*args):
    if calls:
        pathlib.Path(sys.argv[2]).with_name("stalled").touch()
        time.sleep(60)
    calls.append(1)
    return predict(*args)
predicting._linear_predictor = stall
app.main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_killed_predict_leaves_nothing(name, tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    (out / "p.csv").write_text("old")
    (tmp_path / "a.csv").write_text(CLEAN)
    jaxgd.fit(FRAME, "y").save(tmp_path / "m.json")
    monkeypatch.setenv("TMPDIR", str(out))
    words = ["predict", tmp_path / "m.json", tmp_path / "a.csv", "--out", out / "p.csv"]
    with subprocess.Popen([sys.executable, "-c", STALLING, *words]) as process:
        while not (tmp_path / "stalled").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(getattr(signal, name))
    assert (tmp_path / "stalled").exists() and [path.read_text() for path in out.iterdir()] == ["old"]


@pytest.mark.parametrize("words", [[], ["fit"], ["predict"], ["demo"]])
def test_help(words):
    result = command(*words, "--help")
    assert result.exit_code == 0 and "Usage" in result.stdout
