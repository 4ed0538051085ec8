"""What every controller language shares inside the jail: the host link and constraints."""
