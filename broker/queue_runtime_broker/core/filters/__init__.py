"""Which subscriptions get a message: SQL filters, correlation filters and SNS filter policies.

`rules` has the stored form of a rule, and `router` applies a topic's rules to a message. The other
modules serve those two. `sql` and `policies` compile text to the trees of `expressions`, which
evaluate themselves, and `index` finds the few rules that are worth evaluating for a message.
"""
