"""A job goes on with other settings, and with another number of trainers."""

import numpy as np
import pytest
from jobs import MODES, job_flags, ones_for, scanned

every_mode = pytest.mark.parametrize("mode", MODES)
ONES = np.ones((64, 32), np.float32)


def declare(trainer, optimizer, **table):
    trainer.declare("w", 0 * ONES, optimizer)
    trainer.declare_table("t", 4, optimizer, init_scale=0, **table)


def change_in_a_step(sluice, trainer):
    def read():
        return np.append(trainer.get("w"), trainer.lookup("t", range(9), read_only=True))

    before = read()
    trainer.push({"w": ONES, "t": ones_for(sluice, range(9))})
    (change,) = np.unique((before - read()).round(4))
    return pytest.approx(change, abs=1e-3)


@pytest.fixture
def restart(start_site, connect, folder):
    """Stops the site, and returns a new one on its folder, with its trainer 0."""

    def again(site, mode, servers=2, trainers=1):
        if site is not None:
            site.stop()
        site = start_site(
            servers, *job_flags(mode, trainers), "--drain-timeout", "0.3s", folder=folder
        )
        return site, connect(site.addresses, rank=0)

    return again


@every_mode
@pytest.mark.parametrize("servers", [2, 3])
def test_a_restored_parameter_takes_the_declared_settings(sluice, restart, mode, servers):
    site, trainer = restart(None, mode)
    declare(trainer, sluice.SGD(lr=1, momentum=0.5))
    assert change_in_a_step(sluice, trainer) == 1
    site, trainer = restart(site, mode, servers)
    declare(trainer, sluice.SGD(lr=4, momentum=0.25))
    # In geo mode the velocity was the trainer's own.
    assert change_in_a_step(sluice, trainer) == (4 if mode == "geo" else 5)
    assert "fresh optimizer state" not in site.servers[0].log()

    site, trainer = restart(site, mode, servers)
    declare(trainer, sluice.Adam(lr=3))
    assert change_in_a_step(sluice, trainer) == 3
    assert '"t" starts with fresh optimizer state' in site.servers[0].log()


def test_a_restored_table_takes_the_declared_admission_and_eviction(sluice, restart):
    site, trainer = restart(None, "sync")
    declare(trainer, sluice.SGD())
    trainer.push({"t": ones_for(sluice, [1, 2])})
    site, trainer = restart(site, "sync")
    declare(trainer, sluice.SGD(), admit_after=2, evict_after_idle_steps=2)
    for ids in ([2, 3, 4], [2, 3], [2, 3]):
        trainer.lookup("t", ids)
        trainer.push({"t": ones_for(sluice, ids)})
    assert scanned(trainer, "t")[0] == [2, 3]

    site, trainer = restart(site, "sync")
    declare(trainer, sluice.SGD(), max_bytes=256 * 44)
    with pytest.raises(sluice.Error, match="the table is full"):
        trainer.push({"t": ones_for(sluice, range(1000))})


@every_mode
@pytest.mark.parametrize("setting", ["rate", "optimizer"])
def test_what_was_set_while_the_job_ran_survives_a_plain_restart(sluice, restart, mode, setting):
    site, trainer = restart(None, mode)
    declare(trainer, sluice.SGD(lr=1))
    if setting == "rate":
        trainer.set_learning_rate(2)
    else:
        trainer.set_optimizer(sluice.Adam(lr=2))
    assert change_in_a_step(sluice, trainer) == 2
    site, trainer = restart(site, mode)
    declare(trainer, sluice.SGD(lr=1))
    assert change_in_a_step(sluice, trainer) == 2


@every_mode
def test_any_client_can_change_all_settings_of_a_running_job(sluice, restart, connect, mode):
    site, trainer = restart(None, mode)
    declare(trainer, sluice.SGD(lr=1, momentum=0.5))
    assert change_in_a_step(sluice, trainer) == 1
    connect(site.addresses).set_optimizer(sluice.SGD(lr=2, momentum=1))
    # A trainer in geo mode learns of it with its next exchange.
    if mode == "geo":
        assert change_in_a_step(sluice, trainer) == 1.5
    assert change_in_a_step(sluice, trainer) == (5 if mode == "geo" else 4)


@every_mode
def test_trainers_of_one_run_that_disagree_are_refused(sluice, restart, connect, mode):
    site, trainer = restart(None, mode)
    declare(trainer, sluice.SGD(lr=1))
    change_in_a_step(sluice, trainer)
    site, trainer = restart(site, mode, trainers=2)
    declare(trainer, sluice.SGD(lr=2))
    other = connect(site.addresses, rank=1)
    with pytest.raises(sluice.Error, match="it exists as"):
        other.declare_table("t", 4, sluice.SGD(lr=1), init_scale=0)
    with pytest.raises(sluice.Error, match="it exists as"):
        other.declare("w", ONES, sluice.SGD(lr=3))
    declare(other, sluice.SGD(lr=2))


@pytest.mark.parametrize("mode", MODES)
def test_a_new_rank_starts_at_the_slowest_unfinished_one(sluice, restart, connect, mode):
    site, first = restart(None, mode, trainers=3)
    trainers = [first, *(connect(site.addresses, rank=rank) for rank in (1, 2))]
    steps = [3, 3, 3] if mode == "sync" else [3, 2, 1]
    for trainer in trainers:
        declare(trainer, sluice.SGD())
    for step in range(3):
        going = [trainer for trainer in trainers if step < steps[trainer.rank]]
        for push in [one.start_push({"w": ONES}, position=b"%d" % one.rank) for one in going]:
            push.wait()
    trainers[2].finish()
    site, first = restart(site, mode, trainers=4)
    resumed = [first.resume(), *(connect(site.addresses, rank=r).resume() for r in (1, 3))]
    assert resumed == [
        sluice.Progress(3, b"0"),
        sluice.Progress(steps[1], b"1"),
        sluice.Progress(steps[1], b""),
    ]


@every_mode
def test_fewer_trainers_go_on_without_the_others(sluice, restart, connect, mode):
    site, first = restart(None, mode, trainers=2)
    trainers = [first, connect(site.addresses, rank=1)]
    for trainer in trainers:
        declare(trainer, sluice.SGD(lr=1))
    for push in [trainer.start_push({"w": ONES}) for trainer in trainers]:
        push.wait()
    site, trainer = restart(site, mode)
    assert trainer.resume().steps == 1
    declare(trainer, sluice.SGD(lr=1))
    assert [change_in_a_step(sluice, trainer) for _ in range(8)] == [1] * 8
