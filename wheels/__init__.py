"""How the wheels are built. Nothing here is installed."""
