"""Models that take images beside their text."""
