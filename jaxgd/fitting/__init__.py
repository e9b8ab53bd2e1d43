"""`fit`: from the user's arguments to a model, by the fastest route that is safe."""
