"""Runs a training script as far as its loader, and does no harm on the way."""
