"""Lines readings up against each other. Several checks draw their verdicts from the same comparison."""
