"""How containers are shown."""
