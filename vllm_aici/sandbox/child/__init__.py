"""The far side of the jail: the zygote, and the guests that it forks."""
