"""jaxgd as scikit-learn estimators. Their parameters are those of `jaxgd.fit`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

import jaxgd
from jaxgd._core.errors import InputError, needs
from jaxgd._io.tables.columns import Table, is_table
from jaxgd._io.types import MATRIX_NDIM, UserData
from jaxgd.losses import Loss, resolve

with needs("sklearn", "jaxgd.sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import Tags
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import _check_sample_weight, check_is_fitted, column_or_1d, validate_data

_BINARY = 2  # classes

type _LossLike = str | Callable  # a name, a function or a `jaxgd.Loss`
type _PerColumn = ArrayLike | Mapping  # one value, one for each column, or some by name


class _Estimator(BaseEstimator):
    """What the two estimators share. After `fit`, `model_` is the `jaxgd.Model`, with its `summary` and `save`."""

    def __init__(
        self,
        loss: _LossLike = "squared",
        *,
        l1: _PerColumn = 0.0,
        l2: _PerColumn = 0.0,
        groups: _PerColumn | None = None,
        intercept: bool = True,
        bounds: Sequence | Mapping | None = None,
        constraints: object | Sequence = None,
        monotone: _PerColumn | None = None,
        standardize: bool = False,
        extra: Mapping[str, ArrayLike] | None = None,
        categorical: Sequence[Hashable] | None = None,
        unseen: str = "error",
        solver: object = None,
        max_steps: int | None = None,
        tol: float | None = None,
    ) -> None:
        self.loss = loss
        self.l1 = l1
        self.l2 = l2
        self.groups = groups
        self.intercept = intercept
        self.bounds = bounds
        self.constraints = constraints
        self.monotone = monotone
        self.standardize = standardize
        self.extra = extra
        self.categorical = categorical
        self.unseen = unseen
        self.solver = solver
        self.max_steps = max_steps
        self.tol = tol

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _checked(self, X: UserData, reset: bool) -> UserData:
        """Return X, validated but for its cells, which the fit checks. A table stays one, so its text stays codes."""
        if is_table(X) and (reset or self.model_.encoding is not None):
            return Table.of(validate_data(self, X, reset=reset, skip_check_array=True))
        return validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)

    def _fit(
        self, X: UserData, y: np.ndarray, loss: _LossLike, sample_weight: ArrayLike | None, offset: ArrayLike | None
    ) -> Self:
        options = {name: value for name, value in self.get_params(deep=False).items() if name not in ("loss", "unseen")}
        weights = None if sample_weight is None else _check_sample_weight(sample_weight, y)
        missing = "raise" if is_table(X) else None
        self.model_ = jaxgd.fit(X, y, loss, weights=weights, offset=offset, missing=missing, **options)
        self.coef_ = self.model_.coef.T
        self.intercept_ = self.model_.intercept
        self.n_iter_ = max(1, self.model_.steps)  # scikit-learn's checks require at least 1
        return self

    def _eta(self, X: UserData, offset: ArrayLike | None) -> np.ndarray:
        check_is_fitted(self)
        X = self._checked(X, reset=False)
        return self.model_.linear_predictor(X, offset, unseen=self.unseen, missing="raise")


class Regressor(RegressorMixin, _Estimator):
    """A linear model with any loss. `predict` gives the loss's mean."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(
        self, X: UserData, y: ArrayLike, sample_weight: ArrayLike | None = None, offset: ArrayLike | None = None
    ) -> Self:
        targets = validate_data(self, y=y, multi_output=True, y_numeric=True)
        return self._fit(self._checked(X, reset=True), targets, self.loss, sample_weight, offset)

    def predict(self, X: UserData, offset: ArrayLike | None = None) -> np.ndarray:
        eta = self._eta(X, offset)
        return self.model_.mean_of(eta)


class Classifier(ClassifierMixin, _Estimator):
    """A linear classifier with any loss.

    `loss` is by default logistic for two classes and multinomial for more. One of your own sees y as 0, 1, ...

    `l2` is not 0 by default, as it is in `jaxgd.fit`, so that a fold whose classes separate still has an optimum.
    """

    def __init__(
        self,
        loss: _LossLike | None = None,
        *,
        l1: _PerColumn = 0.0,
        l2: _PerColumn = 1e-4,
        groups: _PerColumn | None = None,
        intercept: bool = True,
        bounds: Sequence | Mapping | None = None,
        constraints: object | Sequence = None,
        monotone: _PerColumn | None = None,
        standardize: bool = False,
        extra: Mapping[str, ArrayLike] | None = None,
        categorical: Sequence[Hashable] | None = None,
        unseen: str = "error",
        solver: object = None,
        max_steps: int | None = None,
        tol: float | None = None,
    ) -> None:
        super().__init__(**{name: value for name, value in locals().items() if name not in ("self", "__class__")})

    def fit(
        self, X: UserData, y: ArrayLike, sample_weight: ArrayLike | None = None, offset: ArrayLike | None = None
    ) -> Self:
        if y is not None:  # which `validate_data` refuses in scikit-learn's own words
            y = column_or_1d(y, warn=True)
        labels = validate_data(self, y=y)
        X = self._checked(X, reset=True)
        check_classification_targets(labels)
        counted = labels if sample_weight is None else labels[_check_sample_weight(sample_weight, labels) != 0]
        self.classes_ = np.unique(counted)
        if len(self.classes_) < _BINARY:
            problem = "one class only" if len(counted) else "no row of weight above zero"
            raise InputError(f"y holds {problem}; it needs two")
        loss = self._resolved_loss(len(self.classes_))
        targets = labels if loss.classifies else np.searchsorted(self.classes_, labels)
        self._fit(X, targets, loss, sample_weight, offset)
        self.coef_ = np.atleast_2d(self.coef_)
        self.intercept_ = np.atleast_1d(self.intercept_)
        return self

    def _resolved_loss(self, n_classes: int) -> Loss:
        default = "logistic" if n_classes == _BINARY else "multinomial"
        loss = resolve(self.loss or default)
        if not loss.classifies and n_classes > _BINARY and loss.n_outputs != n_classes:
            raise InputError(f"for this many classes, give the loss as jaxgd.Loss(function, outputs={n_classes})")
        return loss

    def decision_function(self, X: UserData, offset: ArrayLike | None = None) -> np.ndarray:
        """Return a score for each class; for two classes, the second's less the first's."""
        eta = self._eta(X, offset)
        return eta[:, 1] - eta[:, 0] if eta.shape[1:] == (_BINARY,) else eta

    def predict(self, X: UserData, offset: ArrayLike | None = None) -> np.ndarray:
        scores = self.decision_function(X, offset)
        codes = scores.argmax(axis=1) if scores.ndim == MATRIX_NDIM else np.where(scores > 0, 1, 0)
        return self.classes_[codes]

    @available_if(lambda self: self.loss is None or resolve(self.loss).mean is not None)
    def predict_proba(self, X: UserData, offset: ArrayLike | None = None) -> np.ndarray:
        eta = self._eta(X, offset)
        mean = self.model_.mean_of(eta)
        return mean if mean.ndim == MATRIX_NDIM else np.column_stack([1 - mean, mean])
