"""Consumers of records: Prometheus, trace files and OpenTelemetry."""
