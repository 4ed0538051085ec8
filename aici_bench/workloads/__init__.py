"""What is measured, each beside its baseline."""
