"""One process of an ordinary Fluid job. Runs under Python 3.7 with paddlepaddle 1.8.5.

The trainer does not know whose servers it talks to. The role "export" saves a server's two
programs for tools/fluid_to_sluice.py, where the role "pserver" would run them.
"""

import argparse
import json
import os
import sys
import time

import numpy as np
from paddle import fluid
from paddle.fluid.incubate.fleet.base import role_maker
from paddle.fluid.incubate.fleet.parameter_server.distribute_transpiler import fleet
from paddle.fluid.incubate.fleet.parameter_server.distribute_transpiler.distributed_strategy import (  # noqa: E501
    StrategyFactory,
)
from paddle.fluid.transpiler import distribute_transpiler

BATCH = 4
WIDTH = 8

OPTIMIZERS = {
    "sgd": lambda lr: fluid.optimizer.SGD(lr),
    "momentum": lambda lr: fluid.optimizer.Momentum(lr, 0.9, use_nesterov=True),
    "adagrad": lambda lr: fluid.optimizer.Adagrad(lr, initial_accumulator_value=0.1),
    "adam": lambda lr: fluid.optimizer.Adam(lr),
    "lazy_adam": lambda lr: fluid.optimizer.Adam(lr, lazy_mode=True),
    "sgd_l2": lambda lr: fluid.optimizer.SGD(lr, regularization=fluid.regularizer.L2Decay(0.1)),
    "ftrl": lambda lr: fluid.optimizer.Ftrl(lr, l1=1e-4, l2=0.2),
    "rmsprop": lambda lr: fluid.optimizer.RMSProp(lr),
}
STRATEGIES = {
    "sync": StrategyFactory.create_sync_strategy,
    "async": StrategyFactory.create_async_strategy,
    "half_async": StrategyFactory.create_half_async_strategy,
    "geo": lambda: StrategyFactory.create_geo_strategy(2),
}


def parse_args():
    parser = argparse.ArgumentParser()
    parser.add_argument("role", choices=["pserver", "export", "trainer"])
    parser.add_argument("--servers", required=True)
    parser.add_argument("--index", type=int, required=True)
    parser.add_argument("--out")
    parser.add_argument("--trainers", type=int, default=2)
    parser.add_argument("--mode", choices=["transpiler", *STRATEGIES], default="transpiler")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="sgd")
    parser.add_argument("--decay", action="store_true")
    parser.add_argument("--embedding", choices=["sparse", "dense", "table"], default="sparse")
    parser.add_argument("--save", help="a folder for save_persistables")
    parser.add_argument("--shared-rows", action="store_true")
    parser.add_argument("--steps", type=int, default=10)
    # With these sizes, the embedding and the first layer are both split over two servers.
    parser.add_argument("--vocabulary", type=int, default=2100)
    parser.add_argument("--inputs", type=int, default=128)
    parser.add_argument("--hidden", type=int, default=130)
    return parser.parse_args()


def embed(args, ids):
    table = args.embedding == "table"
    if table:
        # Paddle 1.8.5 compares an op's type with this list, so it never finds the table's lookups.
        distribute_transpiler.LOOKUP_TABLE_TYPE = "lookup_table"
    # Paddle deals a table's first values out in the order of lookups, so only equal ones repeat.
    weights = fluid.ParamAttr("emb", fluid.initializer.Constant(0) if table else None)
    sparse = args.embedding != "dense"
    return fluid.layers.embedding(ids, [args.vocabulary, WIDTH], sparse, table, param_attr=weights)


def build_model(args):
    fluid.default_startup_program().random_seed = 7
    ids = fluid.data("ids", [None, 1], "int64", lod_level=1)
    dense = fluid.data("dense", [None, args.inputs], "float32")
    label = fluid.data("label", [None, 1], "float32")
    rows = embed(args, ids)
    hidden = fluid.layers.fc(dense, args.hidden, act="tanh")
    output = fluid.layers.fc([fluid.layers.sequence_pool(rows, "sum"), hidden], 1)
    loss = fluid.layers.mean(fluid.layers.square_error_cost(output, label))
    lr = fluid.layers.exponential_decay(0.01, 2, 0.5, staircase=True) if args.decay else 0.01
    return loss, OPTIMIZERS[args.optimizer](lr)


def distribute(args, loss, optimizer):
    """This role's main and start-up programs, by the older API or by Fleet."""
    if args.mode == "transpiler":
        optimizer.minimize(loss)
        transpiler = fluid.DistributeTranspiler()
        rank = args.index if args.role == "trainer" else 0
        transpiler.transpile(rank, pservers=args.servers, trainers=args.trainers)
        if args.role == "trainer":
            return transpiler.get_trainer_program(), fluid.default_startup_program()
        return transpiler.get_pserver_programs(args.servers.split(",")[args.index])
    role = role_maker.Role.WORKER if args.role == "trainer" else role_maker.Role.SERVER
    fleet.init(
        role_maker.UserDefinedRoleMaker(args.index, role, args.trainers, args.servers.split(","))
    )
    fleet.distributed_optimizer(optimizer, STRATEGIES[args.mode]()).minimize(loss)
    return fleet.main_program, fleet.startup_program


def batch(args, step):
    random = np.random.RandomState(1000 * args.index + step % 5)
    lengths = random.randint(1, 4, BATCH).tolist()
    # Few distinct ids, so that rows repeat within a batch and between trainers.
    ids = random.randint(0, 20, (sum(lengths), 1)) * (args.vocabulary // 20)
    if args.shared_rows:
        # Every trainer then lists the last row of both blocks.
        ids[0], ids[-1] = args.vocabulary // 2 - 1, args.vocabulary - 1
    return {
        "ids": fluid.create_lod_tensor(ids, [lengths], fluid.CPUPlace()),
        "dense": random.randn(BATCH, args.inputs).astype("float32") * (12 / args.inputs),
        "label": random.rand(BATCH, 1).astype("float32"),
    }


def train(args, executor, main, startup, loss):
    if args.mode != "transpiler":
        fleet.init_worker()
    executor.run(startup)
    losses, seconds = [], []
    for step in range(args.steps):
        feed = batch(args, step)
        start = time.perf_counter()
        losses.append(executor.run(main, feed, [loss.name])[0].item())
        seconds.append(time.perf_counter() - start)
    if args.save and args.index == 0:
        fluid.io.save_persistables(executor, args.save, main)
    print(json.dumps({"losses": losses, "seconds": seconds}), flush=True)
    # Sluice's servers exit with the job, so the test reads the weights before it closes stdin.
    sys.stdin.read()
    if args.mode == "transpiler":
        executor.close()
    else:
        fleet.stop_worker()


def run():
    args = parse_args()
    loss, optimizer = build_model(args)
    main, startup = distribute(args, loss, optimizer)
    executor = fluid.Executor(fluid.CPUPlace())
    if args.role == "trainer":
        train(args, executor, main, startup, loss)
    elif args.role == "pserver":
        executor.run(startup)
        executor.run(main)
    else:
        for name, program in (("main", main), ("startup", startup)):
            with open(os.path.join(args.out, f"{name}{args.index}.pb"), "wb") as file:
                file.write(program.desc.serialize_to_string())


if __name__ == "__main__":
    run()
