"""The web page that shows requests: a running proxy's on its admin port, or saved traces."""
