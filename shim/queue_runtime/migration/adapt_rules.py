"""The nearest rules that a target can apply, and how they differ from the source's."""

from collections.abc import Sequence
from dataclasses import replace

from queue_runtime._model.filters.translation import quoted
from queue_runtime._model.topics import DEFAULT_RULE_NAME, Rule
from queue_runtime.errors import Unsupported
from queue_runtime.migration.endpoint import MigrationEndpoint
from queue_runtime.migration.results import Finding

_WAY_OUT = "change the rule at the source first, or at the target afterwards"
_UNFILTERED = "if this loss is accepted, the subscription gets every message, with no filter"


def nearest_rules(
    rules: Sequence[Rule], target: MigrationEndpoint
) -> tuple[Sequence[Rule], list[Finding]]:
    """A filter that cannot be kept gives way to one that matches all, so no message is missed."""
    traits, found = target.traits, []

    def lose(text: str) -> None:
        found.append(Finding("loss", "rules", text, _WAY_OUT))

    def nearest(rule: Rule) -> Rule:
        if rule.action is not None and not traits.has_actions:
            lose(f"{target.name} has no actions, so the rule {quoted(rule)} only filters")
            rule = replace(rule, action=None, action_parameters={})
        try:
            (held,) = traits.held_rules([rule])
        except Unsupported as error:
            named = "" if quoted(rule) in str(error) else f"the rule {quoted(rule)}: "
            lose(f"{named}{error}; {_UNFILTERED}")
            (held,) = traits.held_rules([Rule(rule.name)])
        if (held.name, held.filter) != (rule.name, rule.filter) and held.filter is not True:
            text = f"the rule {quoted(rule)} becomes {quoted(held)}"
            found.append(Finding("note", "rules", text, _WAY_OUT))
        return held

    chosen = list(map(nearest, rules))
    try:
        traits.held_rules(chosen)
    except Unsupported as error:
        lose(f"the rules {', '.join(map(quoted, rules))}: {error}; {_UNFILTERED}")
        chosen = [Rule(DEFAULT_RULE_NAME)]
    filters = all(rule.filter is not True for rule in chosen)
    if filters and (caveat := traits.rule_caveat(rules)):
        found.append(Finding("note", *caveat))
    return tuple(chosen), found
