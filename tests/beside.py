"""A program that uses Sluice, PyTorch and grpcio in one process, after imports in a given order."""

_PROGRAM = """
with sluice.Server() as server, sluice.Client(server.address) as client:
    client.put("x", torch.arange(3))
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60) == b"\\x08\\x01"
    print(client.get("x", device="cpu"))
    for throws in (lambda: torch.ones(2) @ torch.ones(3), lambda: client.get("y")):
        try:
            throws()
        except (RuntimeError, sluice.Error) as error:
            print(type(error).__name__)
"""


def check_beside(order, run):
    """`run` takes a program, and returns its output."""
    output = run(f"import {', '.join(order)}{_PROGRAM}")
    assert "tensor([0, 1, 2])\nRuntimeError\nNotFoundError" in output
