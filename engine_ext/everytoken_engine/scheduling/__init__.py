"""What the engine's scheduler does in each step, as plain logic that needs no vLLM.

`compat.scheduler` tells a `recorder.Recorder` what happens. It prices each step with `costs`, asks
`prefixes` why a prompt missed the cache, and leaves `events` in a `journal`. The proxy fetches them
through `route`.

`compat.pacing` asks a `pacer.Pacer` what each step should read.
"""
