"""A saved model predicts the same, and its file is only ever data."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.genmod.families import Poisson

import jaxgd
from jaxgd import InputError
from jaxgd._io import model_file

FRAME = oracle.frame()
FORMULA = "count ~ region * z + bs(x, df=4) + poly(w, 2) + C(small)"
FIXTURES = Path(__file__).parent / "fixtures"


def test_bit_for_bit_in_a_new_process(tmp_path):
    model = jaxgd.fit_formula(FORMULA, FRAME, "poisson", offset="log(exposure)")
    model.save(tmp_path / "m.json")
    FRAME.to_parquet(tmp_path / "new.parquet")
    script = "import jaxgd, pandas; jaxgd.load('m.json').predict(pandas.read_parquet('new.parquet')).tofile('out')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_array_equal(np.fromfile(tmp_path / "out"), model.predict(FRAME))


@pytest.mark.parametrize("name", ["squared", "logistic", "multinomial", "negative_binomial", "tweedie"])
def test_a_model_opens_whole(name, tmp_path):
    X, y = oracle.problem(name)
    y = {"logistic": y > 0, "multinomial": np.array(["é", "b", "c"])[y.astype(int) % 3]}.get(name, y)
    model = jaxgd.fit(X, y, oracle.LOSSES[name], intercept=name != "squared")
    summary = model.summary()
    model.save(tmp_path / "m.json")
    opened = jaxgd.load(tmp_path / "m.json")
    for field in ("params", "coef", "intercept", "extra", "classes", "value", "status", "message", "steps"):
        assert_array_equal(getattr(opened, field), getattr(model, field), strict=True)
    assert_array_equal(opened.predict(X), model.predict(X))
    assert (opened.loss.name, str(opened.summary())) == (model.loss.name, str(summary))
    opened.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == (tmp_path / "m.json").read_bytes()


def test_format_version_1():
    """Saved from `FORMULA`. The expected rows are statsmodels' predictions."""
    rows = json.loads((FIXTURES / "model_v1_rows.json").read_text())
    model = jaxgd.load(FIXTURES / "model_v1.json")
    assert_allclose(model.predict(rows), rows["expected"], rtol=1e-8)
    assert model.summary().names[:2] == ["Intercept", "region[T.north]"]


def test_format_version_1_keeps_meanings_that_have_since_changed(tmp_path):
    """One offset for two outputs, an empty cell, a whole `cr` basis and unlisted levels, as 0.3.0 predicts them."""
    rows = json.loads((FIXTURES / "model_v1_meanings_rows.json").read_text())
    expected = rows.pop("expected")
    old = jaxgd.load(FIXTURES / "model_v1_meanings.json")
    old.save(tmp_path / "m.json")
    for model in (old, jaxgd.load(tmp_path / "m.json")):
        assert_allclose(model.predict(rows), expected, rtol=1e-12)
        assert "<0.096" in str(model.summary())  # 2 / 21, from 20 resamples


@pytest.mark.filterwarnings("ignore:The design matrix is rank")
def test_format_version_2():
    empty = (FRAME.region == "east") & (FRAME.kind == "b")
    seen = FRAME[~empty].assign(cell=FRAME.region + FRAME.kind)
    expected = smf.glm("count ~ cell + cr(x, df=4)", seen, family=Poisson(), exposure=seen.exposure).fit()
    model = jaxgd.load(FIXTURES / "model_v2.json")
    predicted = model.predict(FRAME, unseen="nan")
    assert_allclose(predicted[~empty], expected.fittedvalues, rtol=1e-6)
    assert np.isnan(predicted[empty]).all()
    assert model.summary().dispersion == pytest.approx(expected.pearson_chi2 / expected.df_resid)


def test_a_mean_of_ones_own(tmp_path):
    X, y = oracle.problem("squared")
    for mean, listed in ((lambda eta: jnp.exp(eta), True), (lambda eta: eta + 1, False)):
        model = jaxgd.fit(X, y, loss := jaxgd.Loss(lambda eta, y: (eta - y) ** 2, mean=mean))
        model.save(tmp_path / "m.json")
        if not listed:
            with pytest.raises(InputError, match="mean of its own"):
                jaxgd.load(tmp_path / "m.json").predict(X)
        assert_array_equal(jaxgd.load(tmp_path / "m.json", None if listed else loss).predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-50], "damaged"),
        (lambda text: text.replace("north", "nortn"), "damaged"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "newer jaxgd"),
        (lambda text: "[]", "not a jaxgd model"),
    ],
)
def test_damaged_and_newer_files(change, message, tmp_path):
    (tmp_path / "m.json").write_text(change((FIXTURES / "model_v1.json").read_text()))
    with pytest.raises(InputError, match=message):
        jaxgd.load(tmp_path / "m.json")


@pytest.mark.parametrize("code", ["open('ran', 'w')", "np.save('ran', x)", "x.tofile('ran')", "[x for x in x]"])
def test_a_stored_formula_may_use_only_listed_transforms(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content = json.loads((FIXTURES / "model_v1.json").read_text())
    content["encoding"]["offset"]["name"] = code
    content["checksum"] = model_file._checksum(dict(list(content.items())[3:]))
    Path("m.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match="not allowed"):
        jaxgd.load("m.json")
    assert os.listdir() == ["m.json"]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("disk full")

    (tmp_path / "m.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="disk full"):
        jaxgd.load(FIXTURES / "model_v1.json").save(tmp_path / "m.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
