"""A streaming proxy for vLLM that keeps every token id and times every chunk.

The public interface is the command line, the HTTP routes, the metrics, the files that it writes,
and `everytoken.traces`. Every other module below this one is private.
"""

__version__ = "0.3.0"
__all__ = ["__version__"]
