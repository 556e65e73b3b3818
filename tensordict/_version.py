"""The version. Its public part is that of the API that is implemented."""

__version__: str = "0.15.7+typed.1"
