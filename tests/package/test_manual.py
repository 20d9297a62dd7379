"""The README, the guides and the reference: their examples run, and their links lead somewhere."""

import os
import re
import shlex
import sys

import pytest
from hosts import two_hosts
from manual import ROOT, check_run, check_script, examples, ring_guide
from servers import free_port

pytestmark = pytest.mark.slow


@pytest.fixture
def installed(bin_dir, package_dir, tmp_path):
    """The variables of a shell in which Sluice is installed."""
    pytest.importorskip("torch")
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    path = f"{tmp_path}:{bin_dir}:{os.environ['PATH']}"
    return {"PATH": path, "PYTHONPATH": package_dir, "OMP_NUM_THREADS": 1}


def test_the_demo_trains(build_dir, tmp_path):
    demo, test = examples("README.md", "sh")[0].splitlines()
    assert test.startswith("./run test ")
    script = demo.replace("./run ", f"'{ROOT}/run' ") + "\n# prints AUC"
    check_script(script, tmp_path, SLUICE_BUILD_DIR=build_dir, SLUICE_CMAKE_ARGS="")


def test_the_readmes_program_runs_alone_and_as_a_job(installed, tmp_path):
    (program,) = examples("README.md", "python")
    (tmp_path / "train.py").write_text(program)
    commands = re.findall(r"`([^`]*python train.py)`", (ROOT / "README.md").read_text())
    assert len(commands) == 2
    for command in commands:
        check_run(program, ["sh", "-c", command], tmp_path, **installed)


@pytest.mark.parametrize("guide", ["recommender", "publishing"])
def test_a_guide_ends_in_a_running_job(guide, installed, tmp_path):
    page = f"docs/guides/{guide}.md"
    for program in examples(page, "python"):
        (tmp_path / program.split()[1]).write_text(program)
    script = "".join(examples(page, "sh")).replace(":6170", f":{free_port()}")
    check_script(script, tmp_path, **installed)


# Gives each container's command namespaces of its own, with no engine. tests/containers has one.
DOCKER = """
docker() {
  [[ $1 == run ]] || return 0
  local settings=() enter
  shift
  while [[ $1 == -* ]]; do
    case $1 in
      --name) enter=ENTER_$2 && shift ;;
      -e) [[ $2 == *=* ]] && settings+=("$2") || settings+=("$2=${!2}") && shift ;;
      --network) shift ;;
    esac
    shift
  done
  shift
  ${!enter} unshare --pid --kill-child env -i "PATH=$PATH" "${settings[@]}" "$@"
}
"""


def test_the_guide_to_rings_ends_in_a_running_job(bin_dir, tmp_path):
    with two_hosts(tmp_path) as (alpha, beta):
        hosts = {"ENTER_alpha": " ".join(alpha.enter), "ENTER_beta": " ".join(beta.enter)}
        path = f"{bin_dir}:{os.environ['PATH']}"
        check_script(DOCKER + ring_guide(), tmp_path, PATH=path, **hosts)


def test_the_clients_python_example(package_dir, tmp_path):
    (example,) = examples("docs/client.md", "python")
    check_run(example, [sys.executable, "-c", example], tmp_path, PYTHONPATH=package_dir)


def test_the_clients_cpp_example(prefix, build_consumer, tmp_path):
    (example,) = examples("docs/client.md", "cpp")
    output = build_consumer(f"-DCMAKE_PREFIX_PATH={prefix}", source=example)
    check_run(example, [output / "main"], tmp_path)


def test_the_trainers_example(bin_dir, data_dir, tmp_path):
    if not (data_dir / "adult").is_dir():
        pytest.skip(f"{data_dir}/adult is missing")
    for file in (data_dir / "adult").iterdir():
        (tmp_path / file.name).symlink_to(file)
    (script,) = examples("docs/trainer.md", "sh")
    check_script(script, tmp_path, PATH=f"{bin_dir}:{os.environ['PATH']}")
    assert len((tmp_path / "probabilities.txt").read_text().split()) == 16281


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)# ]*)#?([^) ]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
