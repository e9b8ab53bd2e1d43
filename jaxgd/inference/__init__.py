"""Standard errors, from the data that a fit keeps a reference to."""
