import numpy as np
from plain_client import TIMEOUT, array_of, pb
from real_paddle import SERVICE
from recording import RECORDING, load_calls


def test_a_recorded_fluid_job_gets_the_replies_that_paddle_gave(pserver):
    server = pserver("--trainers", 2, "--config", RECORDING / "config.toml")
    waiting, compared = [], 0

    def settle():
        nonlocal compared
        for future, expected in waiting:
            reply = pb.VariableMessage.FromString(future.result())
            assert (reply.varname, reply.dims) == (expected.varname, expected.dims)
            if expected.serialized:
                np.testing.assert_allclose(array_of(reply), array_of(expected), atol=1e-5)
                compared += 1
        waiting.clear()

    # A read that came before the last batch barrier had to wait for it, and so may this one. Other
    # calls went out only after their trainer's earlier ones had been answered.
    barriers = 0
    for method, request, expected in load_calls(RECORDING):
        if b"FETCH_BARRIER" in request:
            for future, earlier in waiting:
                if earlier.serialized:
                    future.result()
        call = server.channel.unary_unary(SERVICE + method).future(request, timeout=TIMEOUT)
        barriers += b"BATCH_BARRIER" in request
        waiting.append((call, expected))
        if barriers % 2 == 0:
            settle()
        elif method != "GetVariable" and b"BATCH_BARRIER" not in request:
            call.result()
    assert not waiting
    assert barriers == 10 and compared >= 30
    assert server.process.wait(TIMEOUT) == 0
