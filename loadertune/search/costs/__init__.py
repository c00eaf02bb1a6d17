"""Fits the costs of loading, predicts any setting's run, and projects a run from a trial."""
