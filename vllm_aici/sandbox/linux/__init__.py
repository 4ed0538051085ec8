"""The kernel features that make the jail. Both sides use them."""
