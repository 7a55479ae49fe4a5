"""Which subscriptions get a message: SQL filters, correlation filters and SNS filter policies.

`rules` has the stored form of a rule, and compiles it with the shim's `_model.filters`. `router`
applies a topic's rules to a message, and `index` finds the few that are worth evaluating for it.
"""
