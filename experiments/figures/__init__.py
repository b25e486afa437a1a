"""One script for each figure or table."""

__all__: list[str] = []
