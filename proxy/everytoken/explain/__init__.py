"""Why requests were slow. docs/explain.md gives the method.

An `account` says where some requests' time went, and who caused their waits. `told` makes one from
the engine's own steps. For other requests it is inferred: `evidence` reduces traces to rows and
slow gaps, and for each `scene` of one engine, `steps` finds where the engine was slow, `reads`
whose prompt it was reading, and `inferred` who waited for whom. Both kinds see through a `backlog`
by a `replay`, and `explanation` sums the accounts up.
"""
