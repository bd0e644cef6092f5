"""Lists, chooses, opens and checks devices."""
