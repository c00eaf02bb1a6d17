"""What the supervisor and a trial process say to each other. None of it is saved, or imports torch."""
