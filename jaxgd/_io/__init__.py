"""Tables, formulas, streams of batches, and model files."""
