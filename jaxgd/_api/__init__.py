"""The public calls and their results. Import them from `jaxgd`."""
