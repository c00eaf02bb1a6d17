"""Times trials and calibrations, with a stand-in for the training step."""
