"""Fluid's training protocol, played with generated stubs."""

import json
import subprocess

import numpy as np
import pytest
from plain_client import TIMEOUT, array_of, dense, named, rows_of, sparse

BATCH_BARRIER = named("BATCH_BARRIER@RECV")
FETCH_BARRIER = named("FETCH_BARRIER@RECV")

CONFIG = """
[[variables]]
name = "w.block1"
dims = [3, 2]
value = 10
optimizer = { type = "sgd", lr = 1 }

[[tables]]
name = "emb"
width = 2
init_scale = 0
optimizer = { type = "sgd", lr = 1 }
"""


def gradient(rank, value):
    return dense(f"w@GRAD.block1.trainer_{rank}", np.full((3, 2), value), trainer_id=rank)


def complete(server, rank):
    server.send(named("COMPLETE@RECV", trainer_id=rank))


def step(server, trainers, *gradients):
    """From the last fetch barriers of one step to the point where the next can be read."""
    for _ in range(trainers):
        server.call("GetVariable", FETCH_BARRIER)
    for message in gradients:
        server.send(message)
    for _ in range(trainers):
        server.send(BATCH_BARRIER)


def weights(server):
    return array_of(server.get("w.block1"))[:, 0].tolist()


def test_a_step_averages_the_trainers_and_reads_wait_for_it(pserver):
    server = pserver("--trainers", 2, config=CONFIG)
    assert weights(server) == [10, 10, 10]
    server.call("GetVariable", FETCH_BARRIER)
    server.send(gradient(0, 2))
    early_barrier = server.start("SendVariable", BATCH_BARRIER)
    # The slower trainer still reads the old step.
    assert weights(server) == [10, 10, 10]
    server.call("GetVariable", FETCH_BARRIER)
    early_barrier.result()
    reads = [server.start("GetVariable", named("w.block1")) for _ in range(50)]
    assert server.peek("w.block1")[0, 0] == 10
    server.send(sparse("w@GRAD.block1.trainer_1", [2, 0, 2], 3, np.full((3, 2), 4)))
    server.send(BATCH_BARRIER)
    for read in reads:
        assert array_of(read.result())[:, 0].tolist() == [7, 9, 5]


def test_a_gradient_that_is_sent_again_counts_once_and_needs_no_suffix_when_alone(pserver):
    server = pserver("--trainers", 1, config=CONFIG)
    step(server, 1, gradient(0, 5), dense("w@GRAD.block1", np.ones((3, 2))))
    assert weights(server) == [9, 9, 9]


def test_steps_go_on_after_a_trainer_completes_and_the_server_exits_after_the_last(pserver):
    server = pserver("--trainers", 2, config=CONFIG)
    step(server, 2, gradient(0, 1), gradient(1, 3))
    server.call("GetVariable", FETCH_BARRIER)
    complete(server, 1)
    complete(server, 1)
    assert weights(server) == [8, 8, 8]
    server.refuses("SendVariable", gradient(1, 1), "FAILED_PRECONDITION", "has completed")
    step(server, 1, gradient(0, 1))
    assert weights(server) == [7, 7, 7]
    complete(server, 0)
    assert server.process.wait(TIMEOUT) == 0


def test_completing_releases_a_step_that_waited_for_that_trainer(pserver):
    server = pserver("--trainers", 2, config=CONFIG)
    server.call("GetVariable", FETCH_BARRIER)
    server.send(gradient(0, 1))
    barrier = server.start("SendVariable", BATCH_BARRIER)
    complete(server, 1)
    barrier.result()
    assert weights(server) == [9, 9, 9]


def test_a_wait_ends_with_the_name_of_the_missing_trainer(pserver):
    server = pserver("--trainers", 2, "--step-timeout", "0.5", config=CONFIG)
    for _ in range(2):
        server.call("GetVariable", FETCH_BARRIER)
    server.send(gradient(0, 1))
    server.send(BATCH_BARRIER)
    words = "step 1", "1 of 2 batch barriers", "no gradient from trainer 1"
    server.refuses("GetVariable", named("w.block1"), "DEADLINE_EXCEEDED", *words)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_bad_gradient_is_refused_and_the_job_goes_on(pserver, mode):
    server = pserver("--trainers", 1, "--mode", mode, config=CONFIG)
    for message, code, words in [
        (gradient(0, np.nan), "INVALID_ARGUMENT", "NaN"),
        (gradient(1, 1), "INVALID_ARGUMENT", "no trainer 1"),
        (dense("w@GRAD.block1", [1]), "INVALID_ARGUMENT", "[3, 2]"),
        (dense("w@GRAD.block1", np.ones((3, 2)), "int32"), "INVALID_ARGUMENT", "int32"),
        (sparse("w@GRAD.block1", [3], 9, [[1, 1]]), "OUT_OF_RANGE", "row 3 is outside height 3"),
        (dense("emb@GRAD", [[1, 1]]), "INVALID_ARGUMENT", "SelectedRows"),
        (dense("w@GRAD.block7", [1]), "NOT_FOUND", '"w.block7"'),
        (dense("w.block1", np.ones((3, 2))), "FAILED_PRECONDITION", "parameter"),
    ]:
        server.refuses("SendVariable", message, code, words)
    step(server, 1, gradient(0, 1))
    assert weights(server) == [9, 9, 9]


def test_async_gradients_apply_at_once_at_the_scheduled_rate(pserver, tmp_path):
    np.save(tmp_path / "rates.npy", np.array([1, 0.5, 0.25], "float32"))
    rates = '[[variables]]\nname = "w.block1@RATES"\nfile = "rates.npy"\n'
    server = pserver("--trainers", 2, "--mode", "async", config=CONFIG + rates)
    for steps, expected in [(0, 6), (1, 4), (100, 3)]:
        server.call("DistributeNotify", dense("@LR_DECAY_COUNTER@", [steps], "int64"))
        server.send(gradient(1, 4))
        assert weights(server) == [expected] * 3
    server.refuses("DistributeNotify", dense("other", [1], "int64"), "INVALID_ARGUMENT", "COUNTER")


def test_momentum_moves_absent_rows_when_asked_to_and_skips_an_empty_gradient(pserver):
    config = CONFIG.replace("lr = 1 }", "lr = 1, momentum = 0.5 }", 1)
    config += '[[variables]]\nname = "w.block1@MOVE_ALL_ROWS"\ndims = [0]\n'
    server = pserver("--trainers", 1, config=config)
    for rows in [0], [], [1]:
        step(server, 1, sparse("w@GRAD.block1", rows, 3, np.full((len(rows), 2), 2)))
    assert weights(server) == [7, 8, 10]


def test_optimizer_state_is_served_under_the_names_that_the_config_gives(pserver):
    config = CONFIG.replace('"sgd"', '"adam", beta1 = 0.5, beta2 = 0.75', 1)
    for name, value in ("m@STATE_OF", 0), ("v@STATE_OF", 1), ("b@POWER_OF", 0.5), ("x@STATE_OF", 2):
        config += f'[[variables]]\nname = "{name}/w.block1"\ndims = [1]\nvalue = {value}\n'
    server = pserver("--trainers", 1, "--mode", "async", config=config)
    server.send(gradient(0, 4))
    assert server.peek("m").tolist() == [[2, 2]] * 3
    assert server.peek("v").tolist() == [[4, 4]] * 3
    assert server.peek("b").tolist() == [0.25]
    server.refuses("GetVariableNoBarrier", named("x"), "FAILED_PRECONDITION", "no state number 2")
    server.refuses("GetVariableNoBarrier", named("y"), "NOT_FOUND", '"y"')


def test_geo_adds_deltas_and_each_trainer_pulls_the_rows_it_has_not_seen(pserver):
    server = pserver("--trainers", 2, "--mode", "geo", config=CONFIG)

    def pull(rank):
        reply = server.get("w.block1", table_name="w.block1", trainer_id=rank)
        return rows_of(reply), array_of(reply)[:, 0].tolist()

    server.send(sparse("w.block1.delta", [2], 3, [[1, 1]]))
    assert pull(0) == ([2], [11])
    server.send(sparse("w.block1.delta", [0], 3, [[2, 2]], trainer_id=1))
    assert [pull(0), pull(1), pull(1)] == [([0], [12]), ([0, 2], [12, 11]), ([], [])]
    server.send(dense("w.block1.delta", np.ones((3, 2))))
    assert weights(server) == [13, 11, 12]


def test_a_distributed_table_sums_its_gradients_and_is_saved(pserver, bin_dir, tmp_path):
    server = pserver("--trainers", 2, "--checkpoint-dir", tmp_path / "saves", config=CONFIG)
    ids = dense("ids", [[1 << 40], [5]], "int64", out_varname="rows")
    assert server.call("PrefetchVariable", ids) == dense("rows", np.zeros((2, 2)))
    pushes = [sparse(f"emb@GRAD.trainer_{n}.pserver_0", [5], 100, [[1, 2]]) for n in range(2)]
    step(server, 2, *pushes)
    server.call("GetVariable", FETCH_BARRIER)
    assert array_of(server.call("PrefetchVariable", ids)).tolist() == [[0, 0], [-2, -4]]
    server.refuses("GetVariable", named("emb"), "FAILED_PRECONDITION", "PrefetchVariable")

    for path in "model/emb_0", str(tmp_path / "saves" / "absolute"):
        server.call("CheckpointNotify", named("SAVE@CHECKPOINTNOTIFY", out_varname=path))
        command = [bin_dir / "sluice", "inspect", "--json", tmp_path / "saves" / path]
        (record,) = json.loads(subprocess.check_output(command))
        assert (record["kind"], record["dims"]) == ("selected_rows", [2, 2])


def test_a_checkpoint_stays_inside_the_checkpoint_folder(pserver, tmp_path):
    saves, outside = tmp_path / "saves", tmp_path / "saves-other"
    saves.mkdir()
    outside.mkdir()
    (saves / "link").symlink_to(outside)
    server = pserver("--trainers", 1, "--checkpoint-dir", saves, config=CONFIG)
    for path in "../saves-other/x", str(outside / "x"), "link/x", "absent/../link/x", "", "a/":
        request = named("SAVE@CHECKPOINTNOTIFY", out_varname=path)
        server.refuses("CheckpointNotify", request, "PERMISSION_DENIED", "--checkpoint-dir")
    assert not list(outside.iterdir())
    request = named("SAVE@CHECKPOINTNOTIFY", out_varname="x")
    pserver().refuses("CheckpointNotify", request, "FAILED_PRECONDITION", "--checkpoint-dir")
