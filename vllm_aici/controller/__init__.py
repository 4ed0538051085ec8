"""Inside the jail: a sequence's link to its host, and the API that controllers call."""
