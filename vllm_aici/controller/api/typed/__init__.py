"""Values of a given type, and what is known of their fields."""
