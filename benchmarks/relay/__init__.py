"""The proxy beside nginx and vllm-router. The soak and the scaling benchmark share its rig."""
