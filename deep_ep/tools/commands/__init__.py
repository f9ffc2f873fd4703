"""One module for each `deep-ep` command, and what they share."""
