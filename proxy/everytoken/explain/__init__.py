"""Why requests were slow, from the times of their tokens. docs/explain.md gives the method.

`evidence` reduces traces to rows and slow gaps. For each `scene` of one engine, `steps` finds
where the engine was slow, `reads` whose prompt it was reading, and `ledger` who waited for whom.
`explanation` sums the scenes up.
"""
