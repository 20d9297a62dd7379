"""An optimizer's param_groups, kept in step with its model."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._errors import InvalidArgumentError
from .._optimizers import Optimizer as Rule
from ._groups import rule_of, settings_of
from ._layers import Layers
from ._members import own_name, wants_a_name

Group = dict[str, Any]


class ParamGroups:
    """A parameter that appears in the model joins the group that began with its rule."""

    def __init__(self, model: torch.nn.Module, rule: Rule | Callable[[str], Rule]) -> None:
        self._layers, self._rule = Layers(model), rule
        # Parameters that were added to a group and are not in the model, by their paths.
        self._outsiders: dict[str, Tensor] = {}
        self._first_rules: dict[Rule, Group] = {}
        # Those that have been in a group, by their ids. A script may take them out, or add others.
        self._known: dict[int, Tensor] = {}
        self.all: list[Group] = []
        found = self.parameters()
        if not any(map(wants_a_name, found.values())):
            raise InvalidArgumentError("the model has nothing to train")
        self.follow(found)

    def parameters(self) -> dict[str, Tensor]:
        """Those that there are now, by their paths."""
        found = self._layers.parameters()
        inside = set(map(id, found.values()))
        for number, group in enumerate(self.all):
            for place, p in enumerate(group["params"]):
                if id(p) not in self._known and id(p) not in inside:
                    self._known[id(p)] = self._outsiders[f"group{number}.{place}"] = p
        return found | {path: p for path, p in self._outsiders.items() if id(p) not in inside}

    def shared_settings(self) -> dict[str, Any]:
        first = self.all[0]
        return {key: first[key] for key in first if key != "params" and self._all_have(key)}

    def follow(self, found: dict[str, Tensor]) -> None:
        present = set(map(id, found.values()))
        known = self._known | {id(p): p for group in self.all for p in group["params"]}
        if gone := known.keys() - present:
            self._ungroup(gone)
        self._known = {key: p for key, p in known.items() if key in present}
        for path, parameter in found.items():
            if id(parameter) not in known and (rule := self._rule_for(path, parameter)):
                self._group_for(rule)["params"].append(parameter)
                self._known[id(parameter)] = parameter

    def add(self, param_group: Group) -> None:
        given = param_group["params"]
        added = [given] if isinstance(given, Tensor) else list(given)
        added = [item[1] if isinstance(item, tuple) else item for item in added]
        if not all(isinstance(item, Tensor) for item in added):
            raise TypeError("a group's params must be tensors")
        paths = {id(p): path for path, p in self.parameters().items()}
        outsiders = {
            f"group{len(self.all)}.{i}": p for i, p in enumerate(added) if id(p) not in paths
        }
        paths.update({id(p): path for path, p in outsiders.items()})
        first = self._rule_for(paths[id(added[0])], added[0]) if added else None
        group = settings_of(first or rule_of(self.all[0])) | param_group
        rule_of(group)
        self._outsiders.update(outsiders)
        self._known.update({id(p): p for p in added})
        self._ungroup(set(map(id, added)))
        self.all.append(group | {"params": added})

    def rules(self, names: Mapping[int, str]) -> dict[str, Rule]:
        """What the groups say now, for the parameters with these ids."""
        rules = {}
        for group in self.all:
            rule = rule_of(group)
            rules.update({names[id(p)]: rule for p in group["params"] if id(p) in names})
        if missing := set(names.values()) - rules.keys():
            raise InvalidArgumentError(
                f"{min(missing)} is in none of the param_groups; put it back, and freeze it with "
                "requires_grad_(False)"
            )
        return rules

    def rules_by_name(self, named: Mapping[str, Tensor]) -> dict[str, Rule]:
        return self.rules({id(parameter): name for name, parameter in named.items()})

    def merged_with(self, saved: list[Group]) -> list[Group]:
        """These groups' parameters under the settings of a state_dict's groups."""
        sizes, own_sizes = ([len(g["params"]) for g in some] for some in (saved, self.all))
        if sizes != own_sizes:
            raise ValueError(f"the state_dict has groups of {sizes} parameters, not of {own_sizes}")
        pairs = zip(self.all, saved, strict=True)
        return [own | other | {"params": own["params"]} for own, other in pairs]

    def take_settings(self, groups: list[Group]) -> None:
        for own, other in zip(self.all, groups, strict=True):
            own.update({key: other[key] for key in other.keys() - {"params"}})

    def _all_have(self, key: str) -> bool:
        return all(key in group for group in self.all)

    def _rule_for(self, path: str, parameter: Tensor) -> Rule | None:
        """A function is not asked about a parameter while that is frozen."""
        if not callable(self._rule):
            settings_of(self._rule)
            return self._rule
        if not wants_a_name(parameter):
            return None
        rule = self._rule(own_name(path, parameter))
        settings_of(rule)
        return rule

    def _group_for(self, rule: Rule) -> Group:
        if not any(group is self._first_rules.get(rule) for group in self.all):
            self._first_rules[rule] = settings_of(rule) | {"params": []}
            self.all.append(self._first_rules[rule])
        return self._first_rules[rule]

    def _ungroup(self, ids: set[int]) -> None:
        for group in self.all:
            group["params"][:] = [p for p in group["params"] if id(p) not in ids]


def numbered(
    groups: list[Group], saved: list[Group], names: Mapping[int, str]
) -> Iterator[tuple[int, str, Tensor, Rule]]:
    """The parameters that have names, each with its number in a state_dict's groups."""
    for group, numbers in zip(groups, saved, strict=True):
        rule = rule_of(group)
        for number, parameter in zip(numbers["params"], group["params"], strict=True):
            if id(parameter) in names:
                yield number, names[id(parameter)], parameter, rule
