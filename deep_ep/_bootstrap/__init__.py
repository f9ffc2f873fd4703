"""Construction: the ranks find each other, check that they agree, and open a backend together."""
