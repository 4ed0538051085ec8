"""The controller languages. This code runs inside the jail."""
