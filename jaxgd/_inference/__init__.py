"""Standard errors, intervals and measures of fit."""
