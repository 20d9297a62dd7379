"""Today's programs on release 1's files: those in fixtures/, and ones that it writes now."""

import json

import old_files
import pytest
from builds import FIXTURES, output_of

SOURCES = pytest.mark.parametrize("source", ["fixture", "fresh"])


@SOURCES
@pytest.mark.parametrize(("mode", "servers"), old_files.CHECKPOINTS)
def test_a_checkpoint_restores_and_trains_on_as_in_release_1(
    today_with_python, request, tmp_path, source, mode, servers
):
    folder = (FIXTURES if source == "fixture" else tmp_path) / "checkpoints" / f"{mode}-{servers}"
    if source == "fresh":
        old_files.write_checkpoint(request.getfixturevalue("release1"), folder, mode, servers)
    expected = json.loads(folder.with_suffix(".json").read_text())
    trainers = {"store": 0, "sync": 2}.get(mode, 1)
    for count in old_files.restoring_counts(servers):
        assert old_files.restore(today_with_python, folder, mode, count) == {
            "progress": [[4, "after 3"]] * trainers,
            "restored": expected["saved"],
            "continued": expected[f"on {count}"],
        }, f"on {count} servers"


@SOURCES
def test_a_model_file_scores_as_in_release_1(today, request, tmp_path, source):
    folder = (FIXTURES if source == "fixture" else tmp_path) / "model"
    if source == "fresh":
        old_files.write_model(request.getfixturevalue("release1"), folder)
    expected = json.loads((folder / "predictions.json").read_text())
    assert len(set(expected)) > 10
    # The fixture may come from a processor whose matrix products round differently.
    tolerance = 1e-5 if source == "fixture" else 0
    assert old_files.score(today, folder) == pytest.approx(expected, rel=0, abs=tolerance)


@pytest.mark.parametrize("strategy", ["ps", "hybrid", "allreduce"])
@pytest.mark.parametrize("data", ["demo", "adult"])
def test_training_gives_release_1s_digest(release1, today, data_dir, tmp_path, data, strategy):
    flags = ["--strategy", strategy, "--report", tmp_path / "report"]
    if data == "adult":
        adult = data_dir / "adult"
        if not adult.exists():
            pytest.skip(f"{adult} is missing")
        flags += ["--train", adult / "adult.data", "--test", adult / "adult.test"]
        flags += ["--positive", ">50K"]

    def digest(build):
        launch = ["launch", "--servers", 0 if strategy == "allreduce" else 2, "--trainers", 2]
        output_of(build.program("sluice"), *launch, "--", build.program("trainer"), *flags)
        report = json.loads((tmp_path / "report").read_text())
        (tmp_path / "report").unlink()
        return report["weights_digest"]

    assert digest(today) == digest(release1)
