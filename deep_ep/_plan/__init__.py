"""Checks the arguments of each call, and turns the call into steps of a backend."""
