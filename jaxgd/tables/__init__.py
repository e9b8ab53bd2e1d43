"""From a table's named columns to a design matrix, the same way for fitting and for predicting."""
