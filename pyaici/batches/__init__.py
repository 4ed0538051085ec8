"""Many runs of one controller, from a file of inputs to a file of results."""
