import json
import os
import signal
import subprocess

from waiting import PATIENCE, wait_until


def test_status_names_the_trainer_that_others_wait_for(
    start_pserver, start_trainer, status_of, sluice_command
):
    server = start_pserver("--trainers", 2)
    start_trainer([server], 0)
    wait_until(lambda: status_of(server)["trainers"][0]["state"] == "waiting")
    status = status_of(server)
    first, second = status["trainers"]
    assert (status["state"], status["mode"], status["step"]) == ("up", "sync", 0)
    assert (first["steps"], first["holding_up"]) == (1, False)
    assert first["address"].startswith("127.0.0.1:")
    assert (second["state"], second["address"], second["holding_up"]) == ("absent", None, True)
    text = sluice_command("status", "--servers", server.address, "--timeout", 60).stdout
    assert "trainer 1  absent  <- holding up the step" in text


def test_servers_that_are_down_do_not_hide_the_others(start_pserver, sluice_command, dead_address):
    frozen, live = start_pserver(), start_pserver()
    frozen.process.send_signal(signal.SIGSTOP)
    servers = [dead_address, frozen.address, live.address]
    result = sluice_command("status", "--servers", ",".join(servers), "--json", "--timeout", 4)
    entries = json.loads(result.stdout)
    assert result.returncode == 1 and dead_address in result.stderr
    assert [entry["server"] for entry in entries] == servers
    assert [entry["state"] for entry in entries] == ["down", "down", "up"]
    assert frozen.address in entries[1]["error"]


def test_watch_follows_a_server_through_a_restart(start_pserver, start_process, bin_dir):
    server = start_pserver()
    flags = ["--servers", server.address, "--watch", "--interval", "20ms", "--timeout", 1]
    watch = start_process(bin_dir / "sluice", "status", *flags, stdout=subprocess.PIPE)

    def see(text):
        wait_until(lambda: text in watch.stdout.readline())

    see("now: 0 B/s in")
    server.stop()
    see(f"{server.address}  down: ")
    start_pserver(listen=server.address)
    see(f"{server.address}  store")
    watch.send_signal(signal.SIGINT)
    watch.stdout.read()
    assert watch.wait(PATIENCE) == 0


def test_watch_prints_one_line_of_json_for_each_look(start_pserver, start_process, bin_dir):
    flags = ["--servers", start_pserver().address, "--watch", "--json", "--interval", "20ms"]
    command = [bin_dir / "sluice", "status", *flags, "--timeout", 60]
    watch = start_process(*command, stdout=subprocess.PIPE)
    first, second = (json.loads(watch.stdout.readline())[0] for _ in range(2))
    assert first["uptime_seconds"] < second["uptime_seconds"]


def test_health_needs_no_token_but_status_does(start_pserver, sluice_command, dead_address):
    server = start_pserver(env={**os.environ, "SLUICE_TOKEN": "secret"})
    assert sluice_command("health", server.address, "--timeout", 60).returncode == 0
    refused = sluice_command("status", "--servers", server.address, "--timeout", 60)
    assert refused.returncode == 1 and f"{server.address}  refused: " in refused.stdout
    dead = sluice_command("health", dead_address)
    assert dead.returncode == 1 and f"{dead_address} is not serving" in dead.stderr
