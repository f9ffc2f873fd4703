"""The small parts that every layer uses: limits, settings, argument checks, and access to torch."""
