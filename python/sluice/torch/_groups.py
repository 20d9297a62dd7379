"""Rules as PyTorch's param_groups hold them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, get_args

from .._client import Client
from .._errors import InvalidArgumentError
from .._optimizers import AdamW, optimizer_options
from .._optimizers import Optimizer as Rule

_KINDS = {kind.__name__: kind for kind in get_args(Rule)}
_KEYS = {"initial_accumulator": "initial_accumulator_value"}
# Settings of torch.optim that change its result, and that a rule may lack.
_OTHERS = ("amsgrad", "maximize", "dampening", "lr_decay", "weight_decay", "decoupled_weight_decay")


def settings_of(rule: Rule) -> dict[str, Any]:
    options = optimizer_options(rule)
    return {"rule": options.pop("kind")} | {_KEYS.get(key, key): options[key] for key in options}


def rule_of(group: Mapping[str, Any]) -> Rule:
    kind, values = _KINDS[group["rule"]], {}
    for field in dataclasses.fields(kind):
        value = group[_KEYS.get(field.name, field.name)]
        if field.name == "betas":
            value = tuple(map(float, value))
        values[field.name] = value if isinstance(value, bool | tuple) else float(value)
    for key in _OTHERS:
        implied = kind is AdamW and key == "decoupled_weight_decay"
        if group.get(key) and key not in values and not implied:
            raise InvalidArgumentError(
                f"sluice.{kind.__name__} has no {key}; leave it out, or keep these parameters "
                "under an optimizer of torch.optim"
            )
    rule: Rule = kind(**values)
    return rule


def send_rules(client: Client, wanted: Mapping[str, Rule], known: dict[str, Rule | None]) -> None:
    """Sends those that differ from what the servers are `known` to run, and notes them there."""
    changes: dict[tuple[Rule, bool], list[str]] = {}
    for name, rule in wanted.items():
        if (before := known[name]) != rule:
            only_rate = before is not None and dataclasses.replace(before, lr=rule.lr) == rule
            changes.setdefault((rule, only_rate), []).append(name)
    for (rule, only_rate), names in changes.items():
        if only_rate:
            client.set_learning_rate(rule.lr, names)
        else:
            client.set_optimizer(rule, names)
        known.update(dict.fromkeys(names, rule))
