"""jaxgd as scikit-learn estimators. Their parameters are those of `jaxgd.fit`."""

from typing import Any, Self

import numpy as np

import jaxgd
from jaxgd._core.errors import InputError, needs
from jaxgd._io.tables.columns import Table, is_table
from jaxgd.losses import resolve

with needs("sklearn", "jaxgd.sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import _check_sample_weight, check_is_fitted, column_or_1d, validate_data


class _Estimator(BaseEstimator):
    """After `fit`, `model_` is the `jaxgd.Model`, with its `summary` and `save`."""

    def __init__(
        self,
        loss: Any = "squared",
        *,
        l1: Any = 0.0,
        l2: Any = 0.0,
        groups: Any = None,
        intercept: bool = True,
        bounds: Any = None,
        standardize: bool = False,
        extra: Any = None,
        categorical: Any = None,
        unseen: str = "error",
        solver: Any = None,
        max_steps: int | None = None,
        tol: float | None = None,
    ) -> None:
        self.loss, self.l1, self.l2, self.groups, self.intercept, self.bounds = loss, l1, l2, groups, intercept, bounds
        self.standardize, self.extra, self.categorical, self.unseen = standardize, extra, categorical, unseen
        self.solver, self.max_steps, self.tol = solver, max_steps, tol

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _checked(self, X: Any, reset: bool) -> Any:
        """A table goes through as it is, so that its text stays codes. The cells are checked by the fit itself."""
        if is_table(X) and (reset or self.model_.encoding is not None):
            return Table.of(validate_data(self, X, reset=reset, skip_check_array=True))
        return validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)

    def _fit(self, X: Any, y: np.ndarray, loss: Any, sample_weight: Any, offset: Any) -> Self:
        options = {name: value for name, value in self.get_params(deep=False).items() if name not in ("loss", "unseen")}
        weights = None if sample_weight is None else _check_sample_weight(sample_weight, y)
        self.model_ = jaxgd.fit(
            X, y, loss, weights=weights, offset=offset, missing="raise" if is_table(X) else None, **options
        )
        self.coef_, self.intercept_, self.n_iter_ = self.model_.coef.T, self.model_.intercept, max(1, self.model_.steps)
        return self

    def _eta(self, X: Any, offset: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.linear_predictor(self._checked(X, False), offset, unseen=self.unseen, missing="raise")


class Regressor(RegressorMixin, _Estimator):
    """A linear model with any loss. `predict` gives the loss's mean."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        y = validate_data(self, y=y, multi_output=True, y_numeric=True)
        return self._fit(self._checked(X, True), y, self.loss, sample_weight, offset)

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        eta = self._eta(X, offset)
        return self.model_.mean_of(eta)


class Classifier(ClassifierMixin, _Estimator):
    """`loss` is by default logistic for two classes and multinomial for more. One of your own sees y as 0, 1, ...

    `l2` is not 0 by default, as it is in `jaxgd.fit`, so that a fold whose classes separate still has an optimum.
    """

    def __init__(
        self,
        loss: Any = None,
        *,
        l1: Any = 0.0,
        l2: Any = 1e-4,
        groups: Any = None,
        intercept: bool = True,
        bounds: Any = None,
        standardize: bool = False,
        extra: Any = None,
        categorical: Any = None,
        unseen: str = "error",
        solver: Any = None,
        max_steps: int | None = None,
        tol: float | None = None,
    ) -> None:
        super().__init__(**{name: value for name, value in locals().items() if name not in ("self", "__class__")})

    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        y = validate_data(self, y=column_or_1d(y, warn=True) if y is not None else y)
        X = self._checked(X, True)
        check_classification_targets(y)
        counted = y if sample_weight is None else y[_check_sample_weight(sample_weight, y) != 0]
        self.classes_ = np.unique(counted)
        if len(self.classes_) < 2:
            raise InputError(
                f"y holds {'one class only' if len(counted) else 'no row of weight above zero'}; it needs two"
            )
        loss = resolve(self.loss or ("logistic" if len(self.classes_) == 2 else "multinomial"))
        if not loss.classifies and len(self.classes_) > 2 and loss.outputs != len(self.classes_):
            raise InputError(
                f"for this many classes, give the loss as jaxgd.Loss(function, outputs={len(self.classes_)})"
            )
        self._fit(X, y if loss.classifies else np.searchsorted(self.classes_, y), loss, sample_weight, offset)
        self.coef_, self.intercept_ = np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_)
        return self

    def decision_function(self, X: Any, offset: Any = None) -> np.ndarray:
        eta = self._eta(X, offset)
        return eta[:, 1] - eta[:, 0] if eta.shape[1:] == (2,) else eta

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        eta = self.decision_function(X, offset)
        return self.classes_[eta.argmax(axis=1) if eta.ndim == 2 else (eta > 0).astype(int)]

    @available_if(lambda self: self.loss is None or resolve(self.loss).mean is not None)
    def predict_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        eta = self._eta(X, offset)
        mean = self.model_.mean_of(eta)
        return mean if mean.ndim == 2 else np.column_stack([1 - mean, mean])
