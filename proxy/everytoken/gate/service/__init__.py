"""The gate `service`: completion, latency, throughput and behaviour, by model and tier."""
