"""The HTTP side: the app, the upstream transport and one exchange's life."""
