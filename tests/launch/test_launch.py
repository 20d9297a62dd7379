"""`sluice launch`, with shell scripts as trainers and servers."""

import os
import re
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from waiting import wait_until

FAKE_PSERVER = Path(__file__).with_name("fake_pserver.sh")
PATIENCE = 60

# Prints the ids of a shell, its child, and a child that has left the process group.
FAMILY = "sleep 100 & child=$!; setsid sleep 100 & echo family $$ $child $!; "


@pytest.fixture
def start(bin_dir, tmp_path):
    started = []

    def start_job(flags, script, **variables):
        command = [bin_dir / "sluice", "launch", "--pserver", FAKE_PSERVER, *flags.split()]
        program = ["sh", "-c", script] if isinstance(script, str) else script
        job = subprocess.Popen(
            [*command, "--", *program],
            env={**os.environ, "TMPDIR": str(tmp_path), **variables},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        started.append(job)
        return job

    yield start_job
    for job in started:
        job.kill()
        job.wait()


def finish(job):
    out, err = job.communicate(timeout=PATIENCE)
    return job.returncode, out.decode(), err.decode()


def await_line(stream, text):
    while select.select([stream], [], [], PATIENCE)[0] and (line := stream.readline().decode()):
        if text in line:
            return line
    pytest.fail(f"no line has {text!r}")


def family_of(job):
    return [int(pid) for pid in await_line(job.stdout, "family").split()[-3:]]


def stat_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def is_alive(pid):
    try:
        return stat_of(pid)[0] != "Z"
    except OSError:
        return False


def assert_all_end(pids):
    deadline = time.monotonic() + PATIENCE
    while any(map(is_alive, pids)):
        assert time.monotonic() < deadline, [pid for pid in pids if is_alive(pid)]
        time.sleep(0.01)


def variables_of(out, rank):
    return dict(re.findall(rf"^\[trainer {rank}\] (\w+)=(.*)$", out, re.MULTILINE))


def test_trainers_learn_their_place(start):
    status, out, err = finish(start("--servers 2 --trainers 3", ["env"], PADDLE_TRAINER_ID="7"))
    assert status == 0
    for rank in range(3):
        got = variables_of(out, rank)
        assert got["SLUICE_RANK"] == got["RANK"] == got["SLUICE_LOCAL_RANK"] == str(rank)
        assert got["SLUICE_WORLD"] == got["WORLD_SIZE"] == "3"
        assert got["SLUICE_SERVERS"].split(",") == re.findall(
            r"server \d is process .* at (.*)", err
        )
        assert got["SLUICE_ENDPOINTS"].split(",").index(got["SLUICE_ENDPOINT"]) == rank
        assert "PADDLE_TRAINER_ID" not in got
    assert out.count("got SIGTERM") == 2


def test_no_servers_leaves_the_endpoints(start):
    status, out, _ = finish(start("--servers 0 --trainers 2", ["env"], SLUICE_SERVERS="old:1"))
    assert status == 0
    assert "SLUICE_SERVERS" not in variables_of(out, 1)
    assert len(set(variables_of(out, 1)["SLUICE_ENDPOINTS"].split(","))) == 2


def test_each_job_has_its_own_token_that_is_never_shown(start):
    tokens = set()
    for _ in range(2):
        _, out, err = finish(start("", ["env"], SLUICE_TOKEN="old"))
        token = variables_of(out, 0)["SLUICE_TOKEN"]
        arguments, server_token = re.search(r"arguments: (.*) token: (\w+)", out).groups()
        assert token == server_token and len(token) == 64
        assert token not in arguments + err
        tokens.add(token)
    assert len(tokens) == 2


def test_server_flags_pass_through(start):
    flags = "--trainers 2 --mode ssp --checkpoint-dir d --config c.toml --staleness 3"
    _, out, _ = finish(start(flags + " --server-args=--threads=4", ["env"]))
    assert f"arguments: {flags} --threads=4 --listen 127.0.0.1:0" in out
    assert variables_of(out, 1)["SLUICE_CHECKPOINT_DIR"] == "d"


def test_a_token_file_gives_the_job_its_token(start, tmp_path):
    (tmp_path / "token").write_text("chosen\n")
    _, out, _ = finish(start("--token-file token", ["env"]))
    assert variables_of(out, 0)["SLUICE_TOKEN"] == "chosen"
    assert "token: chosen" in out


def test_each_server_gets_its_index_and_its_metrics_port(start):
    _, out, _ = finish(start("--servers 2 --metrics-listen [::1]:9000", "true"))
    for i in range(2):
        assert f"--server-index {i} --server-count 2 --metrics-listen [::1]:900{i} " in out


def test_servers_and_trainers_get_the_checkpoint_flags(start):
    flags = "--checkpoint-dir d --checkpoint-every 7 --checkpoint-keep 2"
    _, out, _ = finish(start(flags, ["env"]))
    got = variables_of(out, 0)
    assert flags in out
    assert (got["SLUICE_CHECKPOINT_EVERY"], got["SLUICE_CHECKPOINT_KEEP"]) == ("7", "2")


def test_program_arguments_arrive_unchanged(start):
    words = ["--servers", "a,b", "two words", "", "[x,y]", "--", "-h", "launch", "ls"]
    _, out, _ = finish(start("--servers 0", ["printf", "<%s>", *words]))
    assert out == "[trainer 0] " + "".join(f"<{word}>" for word in words) + "\n"


def test_lines_are_whole_prefixed_and_on_their_own_stream(start):
    status, out, err = finish(start("--servers 0 --trainers 2", "seq 20000; printf oops >&2"))
    assert status == 0
    for rank in range(2):
        assert re.findall(rf"\[trainer {rank}\] (.*)", out) == [str(i + 1) for i in range(20000)]
        assert f"[trainer {rank}] oops\n" in err


@pytest.mark.parametrize(
    "death, expected, words",
    [("exit 7", 7, "exited with status 7"), ("kill -9 $$", 137, "was killed by signal 9")],
)
def test_a_failing_trainer_gives_its_status(start, death, expected, words):
    status, _, err = finish(start("--trainers 3", f"[ $RANK = 1 ] && {death}; sleep 100"))
    assert status == expected
    assert f"trainer 1 {words}" in err


def test_a_failing_server_ends_the_job(start):
    status, _, err = finish(start("", "sleep 100", FAKE_SERVER="exit 5"))
    assert status == 5
    assert "server 0 exited with status 5" in err


def test_a_server_may_exit_before_its_trainers(start):
    script = "until [ -s pid ] && ! kill -0 $(cat pid); do touch go; sleep 0.01; done"
    server = "until [ -f go ]; do sleep 0.01; done; echo $$ >pid; exit 0"
    assert finish(start("", script, FAKE_SERVER=server))[0] == 0


def test_a_server_that_fails_to_stop_cleanly_fails_the_job(start):
    assert finish(start("", "true", FAKE_STOP_STATUS="4"))[0] == 4


def test_a_server_that_refuses_to_start_is_not_restarted(start):
    status, out, _ = finish(start("--max-restarts 3", "echo ran", FAKE_START="exit 2"))
    assert status == 2
    assert out.count("arguments") == 1 and "ran" not in out


def test_a_server_that_is_killed_before_it_is_ready_is_restarted(start):
    dies_once = '[ "$SLUICE_RESTART" = 1 ] || kill -9 $$'
    status, out, _ = finish(start("--max-restarts 3", "echo ran", FAKE_START=dies_once))
    assert status == 0
    assert out.count("arguments") == 2 and out.count("ran\n") == 1


def test_a_missing_program_is_named(start):
    status, _, err = finish(start("--max-restarts 3", ["./absent"]))
    assert status == 127
    assert err.count('cannot run "./absent"') == 1


@pytest.mark.parametrize("allowed, expected", [(1, 9), (2, 0), (5, 0)])
def test_restarts_the_whole_job(start, allowed, expected):
    script = "[ $SLUICE_RESTART = 2 ] || exit 9"
    status, out, _ = finish(start(f"--trainers 2 --max-restarts {allowed}", script))
    assert status == expected
    assert re.findall(r"restart: (\d)", out) == ["0", "1", "2"][: allowed + 1]


def test_restarts_after_a_server_is_killed(start):
    job = start("--max-restarts 1", "[ $SLUICE_RESTART = 1 ] || sleep 100")
    os.kill(int(await_line(job.stderr, "server 0 is process").split()[5]), signal.SIGKILL)
    assert finish(job)[0] == 0


def test_what_a_finished_trainer_left_running_is_ended(start):
    job = start("", FAMILY)
    family = family_of(job)
    assert finish(job)[0] == 0
    assert not any(map(is_alive, family))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_job_gently_and_for_good(start, stop):
    job = start("--max-restarts 2", "trap 'echo saved; exit 1' TERM; " + FAMILY + "wait")
    family = family_of(job)
    os.killpg(job.pid, stop)
    status, out, _ = finish(job)
    assert status == 128 + stop
    assert out.index("saved") < out.index("got SIGTERM")
    assert not any(map(is_alive, family))


@pytest.mark.parametrize("stopped", [False, True])
def test_only_a_stopped_trainer_is_told_to_continue(start, stopped):
    script = (
        "import os, signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGCONT})\n"
        "print('pid', os.getpid(), flush=True)\n"
        "signal.sigwait({signal.SIGTERM})\n"
        "print('continued:', signal.sigtimedwait({signal.SIGCONT}, 0.5) is not None)"
    )
    job = start("", [sys.executable, "-c", script])
    trainer = int(await_line(job.stdout, "] pid").split()[-1])
    if stopped:
        os.kill(trainer, signal.SIGSTOP)
        wait_until(lambda: stat_of(trainer)[0] == "T")
    job.terminate()
    assert f"continued: {stopped}" in finish(job)[1]


def test_a_trainer_that_ignores_sigterm_is_killed(start):
    job = start("--grace 50ms", "trap '' TERM; " + FAMILY + "wait")
    family = family_of(job)
    job.terminate()
    assert "trainer 0 did not stop in time" in finish(job)[2]
    assert not any(map(is_alive, family))


@pytest.mark.parametrize("victim", ["launcher", "supervisor"])
def test_sigkill_leaves_no_orphans(start, tmp_path, victim):
    job = start("--grace 1000", "trap '' TERM; " + FAMILY + "yes")
    server = int(await_line(job.stderr, "server 0 is process").split()[5])
    family = family_of(job)
    supervisor = int(stat_of(server)[1])
    os.kill(job.pid if victim == "launcher" else supervisor, signal.SIGKILL)
    assert_all_end([*family, server, supervisor])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--trainers 0", "--trainers"),
        ("--trianers 2", "--trianers"),
        ("--mode fast", "sync|async|ssp|geo"),
        ("--servers 0 --staleness 2", "--staleness"),
        ("--checkpoint-every 5", "needs --checkpoint-dir"),
        ("--servers 2 --metrics-listen 127.0.0.1:65535", "--metrics-listen"),
        ("--metrics-listen 9000", "--metrics-listen"),
        ("--token-file absent", "absent"),
    ],
)
def test_bad_flags_are_refused_by_name(start, flags, words):
    status, out, err = finish(start(flags, "echo ran"))
    assert status != 0 and out == ""
    assert words in err


def test_real_servers_start_and_stop_with_the_job(start, bin_dir):
    flags = f"--pserver {bin_dir / 'pserver'} --servers 2 --trainers 2 --mode ssp --staleness 2"
    status, out, err = finish(start(flags, "echo $SLUICE_SERVERS"))
    assert status == 0, err
    assert re.search(r"\[trainer 1\] 127\.0\.0\.1:\d+,127\.0\.0\.1:\d+", out)
