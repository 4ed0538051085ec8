"""`aici bench`: each workload beside its baselines, on a live server or a simulated GPU."""
