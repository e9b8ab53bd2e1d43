"""`minimize` and `fit_curve`: problems whose parameters are any pytree."""
