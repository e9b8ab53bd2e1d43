"""What every layer shares: errors, results, array helpers, tracing and compilation."""
