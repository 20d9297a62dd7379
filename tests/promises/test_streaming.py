"""Large synchronous steps over each channel, between real processes."""

import concurrent.futures

import numpy as np
import pytest
from jobs import repeatedly
from waiting import wait_until

CHANNELS = {
    "shared memory": {},
    "TCP": {"shared_memory": False},
    "gRPC": {"shared_memory": False, "data_sockets": False},
}
# From this size on, a client with several servers leaves the check for NaN to them.
FLOATS = (2 << 20) + 5
FLAGS = "--trainers", 2, "--metrics-listen", "127.0.0.1:0"


class Job:
    """Two trainers that pull "w" in place. It starts at 0, and `sluice.SGD` has a rate of 1."""

    def __init__(self, sluice, connect, site, on_device=np.asarray, **options):
        self.site, self.on_device = site, on_device
        self.trainers = [connect(site.addresses, rank=rank, **options) for rank in range(2)]
        self.weights = [on_device(np.zeros(FLOATS, np.float32)) for _ in self.trainers]
        self.pool = concurrent.futures.ThreadPoolExecutor(2)
        for trainer in self.trainers:
            trainer.declare("w", np.zeros(FLOATS, np.float32), sluice.SGD(lr=1))

    def start(self, rank, value=1, last=None):
        gradient = np.full(FLOATS, value, np.float32)
        gradient[-1] = value if last is None else last
        push_pull, out = self.trainers[rank].push_pull, {"w": self.weights[rank]}
        return self.pool.submit(push_pull, {"w": self.on_device(gradient)}, out=out)

    def step(self):
        for call in [self.start(0), self.start(1)]:
            call.result()

    def held(self, rank):
        return {float(self.weights[rank].min()), float(self.weights[rank].max())}

    def streamed_steps(self):
        servers = range(len(self.site.servers))
        return min(self.site.metric(index, "streamed_steps_total") for index in servers)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_device(request):
    if request.param == "cpu":
        return np.asarray
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    return lambda array: torch.from_numpy(array).cuda()


@pytest.mark.parametrize("servers", [1, 2])
@pytest.mark.parametrize("channel", CHANNELS)
def test_a_nan_in_another_ranks_last_block_changes_nothing(
    sluice, start_site, connect, on_device, channel, servers
):
    job = Job(sluice, connect, start_site(servers, *FLAGS), on_device, **CHANNELS[channel])
    for _ in range(3):
        job.step()
    assert job.streamed_steps() > 0
    waiting = job.start(0)
    with pytest.raises(sluice.Error, match="NaN") as refusal:
        job.start(1, last=np.nan).result()
    assert "taken" not in str(refusal.value)
    assert job.held(1) == {-3} == set(np.unique(connect(job.site.addresses).get("w")))
    job.start(1, value=5).result()
    waiting.result()
    assert job.held(0) == job.held(1) == {-6}


@pytest.mark.parametrize("channel", CHANNELS)
def test_a_job_that_fails_after_such_a_nan_leaves_the_committed_weights(
    sluice, start_site, connect, on_device, channel
):
    site = start_site(2, *FLAGS, "--heartbeat-timeout", "2s")
    job = Job(sluice, connect, site, on_device, **CHANNELS[channel])
    job.step()
    waiting = job.start(0)
    with pytest.raises(sluice.Error, match="NaN"):
        job.start(1, last=np.nan).result()
    job.trainers[1].close()
    with pytest.raises(sluice.Error, match="trainer 1"):
        waiting.result()
    assert job.held(0) == job.held(1) == {-1}


@pytest.mark.parametrize("servers", [1, 2])
def test_readers_and_checkpoints_see_whole_steps(sluice, start_site, connect, folder, servers):
    site = start_site(servers, *FLAGS, "--checkpoint-every", 3, folder=folder)
    job, reader = Job(sluice, connect, site), connect(site.addresses)

    def read():
        weights = reader.pull(["w"])["w"]
        assert weights.min() == weights.max()

    with repeatedly(read):
        for _ in range(20):
            job.step()
    assert job.streamed_steps() > 0
    wait_until(lambda: all(site.saves()))
    site.crash(0)
    again = connect(site.addresses, rank=0)
    steps = again.resume().steps
    assert steps > 0 and set(np.unique(again.get("w"))) == {-steps}


def test_status_shows_the_channel_of_each_client(start_site, connect, sluice_command):
    site = start_site(1, "--trainers", len(CHANNELS))
    for rank, options in enumerate(CHANNELS.values()):
        client = connect(site.addresses, rank=rank, connections=2, **options)
        client.put("large", np.zeros(FLOATS, np.float32))

    def channels():
        return {client["rank"]: client["channels"] for client in site.status()[0]["clients"]}

    wait_until(lambda: channels() == {rank: [kind] * 2 for rank, kind in enumerate(CHANNELS)})
    assert (
        "(rank 1)  TCP on 2 channels"
        in sluice_command("status", "--servers", *site.addresses).stdout
    )


def test_a_step_that_a_frozen_server_holds_up_says_so_and_what_to_do(sluice, connect, start_site):
    job = Job(sluice, connect, start_site(2, *FLAGS))
    job.step()
    ones = {"w": np.ones(FLOATS, np.float32)}
    with job.site.frozen(1):
        calls = [
            job.pool.submit(trainer.push_pull, ones, out={"w": weights}, timeout=0.5)
            for trainer, weights in zip(job.trainers, job.weights, strict=True)
        ]
        errors = [str(call.exception()) for call in calls]
    for error, weights in zip(errors, job.weights, strict=True):
        assert f"no answer from server {job.site.addresses[1]}" in error
        assert "no server has taken it" in error
        assert (weights == -1).all() or "pull them again" in error
    job.step()
    assert all((weights == -2).all() for weights in job.weights)


def test_a_push_that_times_out_in_an_open_step_says_how_to_go_on(sluice, connect, start_site):
    job = Job(sluice, connect, start_site(1, *FLAGS))
    for _ in range(2):
        with pytest.raises(sluice.DeadlineExceededError, match="connect anew, and resume"):
            job.trainers[0].push({"w": np.ones(FLOATS, np.float32)}, timeout=0.2)


def test_shared_memory_leaves_a_small_server_room_for_its_steps(sluice, connect, start_site):
    job = Job(sluice, connect, start_site(1, *FLAGS, "--max-memory", "56MiB"))
    for _ in range(3):
        job.step()
    assert all((weights == -3).all() for weights in job.weights)
