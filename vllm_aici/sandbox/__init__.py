"""Jailed processes for controllers. The files here serve both sides of the jail."""
