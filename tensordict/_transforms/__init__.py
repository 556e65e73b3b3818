"""Taking a container apart and putting it together again, for pytrees, vmap and pickles."""
