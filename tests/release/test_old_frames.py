"""Today's server answers the recorded frames of release 1's client as release 1's server did."""

import wire
from builds import FIXTURES


def test_each_call_gets_the_recorded_answer(start_pserver, tmp_path):
    server = start_pserver(*wire.SERVER_FLAGS, tmp_path)
    frame_type = wire.frame_class((FIXTURES / "schemas.pb").read_bytes())
    recording = wire.load(FIXTURES / "frames.json.gz")
    recorded, answers = wire.replay(recording, frame_type, server.address)

    assert len(recorded.by_call()) > 30
    assert answers.by_call() == recorded.by_call()
    for welcome in (*recorded.welcomes, *answers.welcomes):
        welcome.instance = bool(welcome.instance)
        welcome.checkpoint_folder = bool(welcome.checkpoint_folder)
    assert answers.welcomes == recorded.welcomes
