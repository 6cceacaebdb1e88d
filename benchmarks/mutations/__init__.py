"""Ways in which an upgrade breaks a service, and whether the gate lets them pass."""
