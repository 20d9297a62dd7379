"""Turns one server's transpiled Fluid programs into a config for `pserver --config`.

Run it with the interpreter that has Paddle, once for each server. MAIN and STARTUP are files that
hold `program.desc.serialize_to_string()`. docs/fluid.md has an example.
"""

from __future__ import annotations

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import fluid

VarType = fluid.core.VarDesc.VarType
COUNTER = "@LR_DECAY_COUNTER@"
# By listen_and_serv's distributed_mode. Half-async differs from async only in the trainer.
MODES = ["sync", "async", "async", "geo"]
# Each optimizer op's inputs that hold state, in the order in which Sluice keeps them.
STATE = {
    "momentum": ["Velocity"],
    "adagrad": ["Moment"],
    "adam": ["Moment1", "Moment2"],
    "ftrl": ["SquaredAccumulator", "LinearAccumulator"],
}


class UnsupportedError(Exception):
    """The program does something that a Sluice server would not."""


def toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def take_table_initializers(startup: Any) -> dict[str, dict[str, Any]]:
    """How each distributed table's rows start. Removes the ops, which would fill a whole table."""
    block, tables = startup.global_block(), {}
    for index, op in reversed(list(enumerate(block.ops))):
        for name in op.output_arg_names:
            if block.var(name).type == VarType.SELECTED_ROWS:
                tables[name] = {"width": block.var(name).shape[1], **first_rows(name, op)}
                block._remove_op(index)
    return tables


def first_rows(table: str, op: Any) -> dict[str, Any]:
    if op.type == "fill_constant" and op.attr("value") == 0:
        return {"init_scale": 0}
    if op.type == "uniform_random" and op.attr("min") == -op.attr("max"):
        return {"init_scale": op.attr("max"), "seed": abs(op.attr("seed"))}
    if op.type.endswith("gaussian_random") and op.attr("mean") == 0:
        print(f"fluid_to_sluice: new rows of {table} will be uniform, not normal", file=sys.stderr)
        return {"init_scale": op.attr("std") * math.sqrt(3), "seed": abs(op.attr("seed"))}
    raise UnsupportedError(f"{table}: a table's rows must start at zero, or at random around it")


class Converter:
    def __init__(self, main: Any, startup: Any, folder: Path) -> None:
        serves = [op for op in main.global_block().ops if op.type == "listen_and_serv"]
        if not serves:
            raise UnsupportedError("MAIN has no listen_and_serv op; is it a pserver's program?")
        self.serve = serves[0]
        if self.attribute("dc_asgd", False):
            raise UnsupportedError("DC-ASGD is not supported")
        self.trainers = self.serve.attr("Fanin")
        self.mode = MODES[self.attribute("distributed_mode", 0)]
        self.main = main
        self.folder = folder
        self.scope = fluid.core.Scope()
        self.executor = fluid.Executor(fluid.CPUPlace())
        self.initializers = take_table_initializers(startup)
        self.executor.run(startup, scope=self.scope)
        self.rates: dict[str, Any] = {}
        self.entries: list[dict[str, Any]] = []
        self.tables: list[dict[str, Any]] = []

    def attribute(self, name: str, default: Any) -> Any:
        return self.serve.attr(name) if self.serve.has_attr(name) else default

    def value(self, name: str) -> Any:
        variable = self.scope.find_var(name)
        if variable is None or not variable.get_tensor()._is_initialized():
            raise UnsupportedError(f"STARTUP gives {name} no value")
        return np.array(variable.get_tensor())

    def save(self, name: str, array: Any) -> str:
        file = name.replace("%", "%25").replace("/", "%2F") + ".npy"
        np.save(str(self.folder / file), array)
        return file

    def convert(self, steps: int | None) -> str:
        routes = sorted(route.rsplit(":", 1) for route in self.serve.attr("grad_to_block_id"))
        blocks = [(gradient, self.main.block(int(index))) for gradient, index in routes]
        updates = [op for _, block in blocks for op in block.ops if op.input_names]
        rates = {op.input("LearningRate")[0] for op in updates if "LearningRate" in op.input_names}
        self.tabulate_rates(rates, steps)
        for gradient, block in blocks:
            if self.mode == "geo":
                self.add_geo_parameter(gradient)
            else:
                self.add_parameter(gradient, block)
        lines = [f"# pserver --trainers {self.trainers} --mode {self.mode} --config config.toml"]
        for kind, entries in (("variables", self.entries), ("tables", self.tables)):
            for entry in entries:
                lines += ["", f"[[{kind}]]", *(f"{key} = {toml(v)}" for key, v in entry.items())]
        return "\n".join(lines) + "\n"

    def tabulate_rates(self, names: set[str], steps: int | None) -> None:
        """Runs Paddle's own schedule, whatever its formula, and keeps the rate of each step."""
        block = self.attribute("lr_decay_block_id", -1)
        scheduled = self.main.global_block().has_var(COUNTER)
        if scheduled and steps is None:
            raise UnsupportedError("the learning rate has a schedule; give --steps")
        for variable in self.main.list_vars():
            self.scope.var(variable.name)
        # Fleet's servers add up one counter for each trainer. The older API increments its own.
        share = self.scope.find_var(COUNTER + ".trainer_0")
        table: dict[str, list[float]] = {name: [] for name in names}
        for _ in range(steps if scheduled and steps else 1):
            if block >= 0:
                self.executor._default_executor.run(
                    self.main.desc, self.scope, block, False, False, []
                )
            for name in names:
                table[name].append(self.value(name).item())
            if share is not None:
                share.get_tensor().set(np.array(share.get_tensor()) + 1, fluid.CPUPlace())
        self.rates = {name: np.array(rates, "float32") for name, rates in table.items()}

    def add(self, name: str, optimizer: dict[str, Any]) -> None:
        if name in self.initializers:
            self.tables.append({"name": name, **self.initializers[name], "optimizer": optimizer})
            return
        value = self.value(name)
        if value.dtype != np.float32:
            raise UnsupportedError(f"{name} is {value.dtype}, and parameters must be float32")
        self.entries.append({"name": name, "file": self.save(name, value), "optimizer": optimizer})

    def add_geo_parameter(self, delta: str) -> None:
        name = delta[: -len(".delta")]
        self.add(name, {"type": "sgd"})
        if f"{delta}:{name}" in self.serve.attr("sparse_grad_to_param"):
            self.entries.append({"name": name + "@PULL_CHANGED_ROWS", "dims": [0]})

    def add_parameter(self, gradient: str, block: Any) -> None:
        updates = [op for op in block.ops if "Param" in op.input_names]
        if len(updates) != 1:
            raise UnsupportedError(f"{gradient} has {len(updates)} optimizer ops, not one")
        update = updates[0]
        name, rate = update.input("Param")[0], update.input("LearningRate")[0]
        optimizer, moves_all_rows = self.optimizer(update)
        optimizer["lr"] = self.rates[rate][0].item()
        decay = self.weight_decay(gradient, block, update)
        if decay:
            if update.type not in ("sgd", "momentum", "adam"):
                raise UnsupportedError(f"{name}: {update.type} with L2 decay is not supported")
            optimizer["weight_decay"] = decay
        self.add(name, optimizer)
        self.name_state(name, update)
        if moves_all_rows or decay:
            self.entries.append({"name": name + "@MOVE_ALL_ROWS", "dims": [0]})
        sparse = self.main.global_block().var(gradient).type == VarType.SELECTED_ROWS
        # Paddle 1.8's sparse Adam advances its bias correction before the update, not after.
        if update.type == "adam" and sparse and not decay and paddle.__version__.startswith("1.8"):
            self.entries.append({"name": name + "@SKIP_FIRST_STEP", "dims": [0]})
        if len(self.rates[rate]) > 1:
            self.entries.append(
                {"name": name + "@RATES", "file": self.save(rate, self.rates[rate])}
            )

    def name_state(self, parameter: str, op: Any) -> None:
        """Lets save_persistables fetch the optimizer's state."""
        links = [(key, "STATE_OF", i) for i, key in enumerate(STATE.get(op.type, []))]
        if op.type == "adam":
            links += [(f"Beta{i}Pow", "POWER_OF", op.attr(f"beta{i}")) for i in (1, 2)]
        for key, kind, number in links:
            name = f"{op.input(key)[0]}@{kind}/{parameter}"
            self.entries.append({"name": name, "dims": [1], "value": number})

    def optimizer(self, op: Any) -> tuple[dict[str, Any], bool]:
        """The op's settings, and whether a sparse gradient moves the rows that it leaves out."""
        if op.type == "sgd":
            return {"type": "sgd"}, False
        if op.type == "momentum":
            nesterov = op.attr("use_nesterov")
            return {"type": "sgd", "momentum": op.attr("mu"), "nesterov": nesterov}, True
        if op.type == "adagrad":
            start = self.value(op.input("Moment")[0]).flat[0].item()
            return {
                "type": "adagrad",
                "eps": op.attr("epsilon"),
                "initial_accumulator": start,
            }, False
        if op.type == "ftrl":
            return {"type": "ftrl", **{k: op.attr(k) for k in ("l1", "l2", "lr_power")}}, False
        tensors = [k for k in ("Beta1Tensor", "Beta2Tensor") if k in op.input_names and op.input(k)]
        if op.type == "adam" and not tensors:
            settings = {"beta1": op.attr("beta1"), "beta2": op.attr("beta2")}
            settings.update(eps=op.attr("epsilon"), fluid_epsilon=True)
            return {"type": "adam", **settings}, not op.attr("lazy_mode")
        raise UnsupportedError(
            f"{op.input('Param')[0]}: {op.type} is not supported; Sluice has sgd, momentum, "
            "adagrad, ftrl, and adam with constant betas"
        )

    def weight_decay(self, gradient: str, block: Any, update: Any) -> float:
        """The block's L2 decay. Refuses any op that neither decays nor averages the trainers."""
        decay = 0.0
        for op in block.ops:
            source = op.input("X")[0] if op.type == "scale" else None
            if source == update.input("Param")[0]:
                decay += op.attr("scale")
            elif source == gradient and np.isclose(op.attr("scale") * self.trainers, 1):
                continue
            elif op is not update and op.type != "sum" and "_pow_acc" not in (source or ""):
                raise UnsupportedError(f"{gradient}: the server op {op.type} is not supported")
        return decay


def load(path: Path) -> Any:
    try:
        return fluid.Program.parse_from_string(path.read_bytes())
    except fluid.core.EnforceNotMet as error:
        raise UnsupportedError(f"{path} is not a serialized Fluid program") from error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("main", metavar="MAIN", type=Path)
    parser.add_argument("startup", metavar="STARTUP", type=Path)
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="gets config.toml and values")
    parser.add_argument("--steps", type=int, help="how far to follow a learning rate schedule")
    args = parser.parse_args()
    if args.steps is not None and args.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        converter = Converter(load(args.main), load(args.startup), args.folder)
        args.folder.mkdir(parents=True, exist_ok=True)
        config = args.folder / "config.toml"
        config.write_text(converter.convert(args.steps), encoding="utf-8")
    except (UnsupportedError, OSError) as error:
        sys.exit(f"fluid_to_sluice: {error}")
    print(f"pserver --trainers {converter.trainers} --mode {converter.mode} --config {config}")


if __name__ == "__main__":
    main()
