"""What a buffer needs while it runs: the order of its calls on streams, receive hooks, and its lifetime."""
