"""Whatever sends load or starts engines: replay, accuracy and sweep."""
