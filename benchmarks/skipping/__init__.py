"""What the engine gains by skipping rows that cannot change an answer."""
