"""How tokens are drawn: sampling values, leases, logit programs and searches."""
