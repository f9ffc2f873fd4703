"""Starts or joins the ranks that a command runs on, and ends the command when one of them stops answering."""
