"""The released home of `grammars`."""
