"""Past a limit, the refusal names it and comes before any payload, and other clients go on."""

import pytest
from raw_client import FLOAT32, INT64, Door, Refused, floats
from waiting import wait_until

MIB = 1 << 20
DEEPEST = "s/" * 32 + "w"


def levels(count, key="offsets"):
    return [{key: [0, 1]}] * count


@pytest.fixture
def door(start_pserver):
    return Door(start_pserver("--max-memory", "64MiB", "--trainers", 1).address)


def test_a_variable_may_reach_each_limit_but_not_pass_it(door):
    client, other = door.greet(), door.greet()
    for at_limit, beyond, reason in [
        (floats("n" * 8192, 1), floats("n" * 8193, 1), "8193 bytes; the limit is 8192"),
        (floats(DEEPEST, 1), floats("s/" + DEEPEST, 1), "33 scopes deep; the limit is 32"),
        (floats("w", *[1] * 32), floats("w", *[1] * 33), "33 dims.*32"),
        (floats("w", 1, lod=levels(16)), floats("w", 1, lod=levels(17)), "17 .*levels.*16"),
    ]:
        client.ask(put={}, values=[at_limit], data=bytes(4))
        with pytest.raises(Refused, match=f"INVALID_ARGUMENT: .*{reason}"):
            client.ask(put={}, values=[beyond], data=bytes(4))
        other.put_and_get()


def test_fluids_service_has_the_same_limits(door):
    one = {"varname": "w", "data_type": FLOAT32, "dims": [1], "serialized": bytes(4)}
    for beyond, reason in [
        ({"varname": "n" * 8193}, "limit is 8192"),
        ({"varname": "s/" + DEEPEST}, "limit is 32"),
        ({"dims": [1] * 33}, "dims; the limit is 32"),
        ({"lod": levels(17, "lod_data"), "lod_level": 17}, "levels.*16|16 .*levels"),
    ]:
        with pytest.raises(Refused, match=reason):
            door.fluid("SendVariable", **one | beyond)
        door.fluid("SendVariable", **one)


def test_what_cannot_fit_is_refused_before_its_bytes_come(door):
    client, other = door.greet(), door.greet()
    for message, (dims, reason) in enumerate(
        [
            ((16 * MIB + 1,), "RESOURCE_EXHAUSTED: .*--max-memory"),
            ((1 << 40, 1 << 40), "INVALID_ARGUMENT: .*1099511627776"),
        ],
        start=1,
    ):
        with pytest.raises(Refused, match=reason):
            client.ask(put={}, values=[floats("w", *dims)], message=message)
        other.put_and_get()
    client.put_and_get()


def test_a_small_lookup_cannot_ask_for_more_than_the_memory(door):
    client, other = door.greet(), door.greet()
    width, ids = 4096, 8192
    client.ask(put={}, values=[floats("rows", 1, width)], data=bytes(4 * width))
    table = {"width": width, "admit_after": 1}
    client.ask(declare={"name": "emb", "table": table, "optimizer": {"lr": 1}})
    too_much = "RESOURCE_EXHAUSTED: .*--max-memory"
    with pytest.raises(Refused, match=too_much):
        lookup = {"name": "emb", "dtype": INT64, "dims": [ids]}
        client.ask(train={"read_only": True}, values=[lookup], data=bytes(8 * ids))
    for name in ("emb", "rows"):
        with pytest.raises(Refused, match=too_much):
            lookup = {"data_type": INT64, "dims": [ids], "serialized": bytes(8 * ids)}
            door.fluid("PrefetchVariable", table_name=name, **lookup)
    other.put_and_get()


def test_half_finished_uploads_are_bounded_and_freed(door):
    limit = 4096
    client, other = door.greet(), door.greet()
    for message in range(1, limit + 2):
        client.request(put={}, values=[floats("w", 1)], message=message)
    with pytest.raises(Refused, match=f"RESOURCE_EXHAUSTED: .*{limit} half-finished uploads"):
        client.answer()
    client.send(chunk_of=1, data=b"full")
    assert client.answer().response.call == 1
    assert other.ask(get={"names": ["w"]}).data == b"full"
    client.send(goodbye=True)
    description = 1024 + 4 * (len("w") + 8)
    wait_until(lambda: other.status().memory_bytes == 4 + description)


def test_a_client_that_falls_silent_loses_the_memory_of_its_upload(start_pserver):
    door = Door(start_pserver("--heartbeat-timeout", 2).address)
    client = door.greet()
    client.request(put={}, values=[floats("w", MIB)], message=1)
    assert client.status().memory_bytes == 4 * MIB
    with pytest.raises(Refused):
        client.receive()
    wait_until(lambda: door.greet().status().memory_bytes == 0)


@pytest.mark.slow
def test_one_call_carries_a_bounded_number_of_variables(door):
    client, other = door.greet(), door.greet()
    beyond = (1 << 18) + 1
    for request in ({"put": {}, "values": [{}] * beyond}, {"get": {"names": ["w"] * beyond}}):
        with pytest.raises(Refused, match="RESOURCE_EXHAUSTED: .*262145 .*limit is 262144"):
            client.ask(**request)
        other.put_and_get()
