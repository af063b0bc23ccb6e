"""What every layer uses: the results, errors and causes, and small tools."""

__version__ = "0.4.0"
