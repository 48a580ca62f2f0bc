"""Takes a call from a layer to a backend, and its gradient back."""
