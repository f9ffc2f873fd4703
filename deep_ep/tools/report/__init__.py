"""Reads traces and says what they show. Hosts' clocks differ, so times are compared only within one rank."""
