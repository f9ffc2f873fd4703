"""Checks every interface on every backend that a job can use, and keeps the outcome in a file for a bug report."""
