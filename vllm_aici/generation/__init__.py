"""Inside the jail: constraints, stops, and the state machine that writes text under them."""
