"""The languages of rules: Azure's SQL and SNS's filter policies.

`sql` and `policies` compile text to the trees of `expressions`, which evaluate themselves. The
broker routes by those trees, and the shim translates them from one language to the other.
"""
