"""Models behind HTTP: our own servers, and hosted APIs."""
