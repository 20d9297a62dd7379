"""Has release 1 write everything in fixtures/. `./run release-fixtures` runs this."""

import shutil
import subprocess
import sys
import tempfile

import old_files
import surface
import wire
from builds import FIXTURES, find_release1


def record_frames(release1):
    with tempfile.TemporaryDirectory() as folder:
        command = [release1.program("pserver"), "--listen=127.0.0.1:0", *wire.SERVER_FLAGS, folder]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, text=True, **streams) as server:
            try:
                ready = next(line for line in server.stdout if "listening on" in line)
                return wire.record(release1, ready.split()[-1])
            finally:
                server.kill()


def main():
    release1 = find_release1() or sys.exit("run ./run release-fixtures")
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    lines = [line for part in surface.PARTS for line in surface.lines(release1, part)]
    (FIXTURES / "surface.txt").write_text("\n".join(lines) + "\n")
    (FIXTURES / "schemas.pb").write_bytes(surface.compile_schemas(release1.source))
    wire.save(record_frames(release1), FIXTURES / "frames.json.gz")
    old_files.write_model(release1, FIXTURES / "model")
    for mode, servers in old_files.CHECKPOINTS:
        folder = FIXTURES / "checkpoints" / f"{mode}-{servers}"
        old_files.write_checkpoint(release1, folder, mode, servers)


if __name__ == "__main__":
    main()
