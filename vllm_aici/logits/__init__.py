"""Logit programs: formulas that a controller builds, the host checks, and an engine evaluates.

`operations`, `expression` and `analysis` import no array library, since every sandbox loads them.
"""
