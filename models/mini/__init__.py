"""A procedural world of heads, and the small models trained on it."""
