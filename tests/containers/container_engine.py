"""Drives Docker or Podman, which take the same commands apart from building and health checks."""

import json
import os
import subprocess
from pathlib import Path

from waiting import PATIENCE

ROOT = Path(__file__).resolve().parents[2]
IMAGE = "localhost/sluice:test"
BOOTSTRAPPED_IMAGE = "localhost/sluice-debian:12"


class Engine:
    def __init__(self, program):
        self.program = program
        self.is_podman = program == "podman"

    def __call__(self, *arguments, check=True):
        """Runs a command of the engine, and returns the CompletedProcess."""
        command = [self.program, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
        assert not check or done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        return done

    def build_image(self, scratch):
        settings = {name: os.environ.get(name) for name in ("SLUICE_JOBS", "SLUICE_CMAKE_ARGS")}
        settings["BASE_IMAGE"] = os.environ.get("SLUICE_BASE_IMAGE")
        command = ["docker", "build"]
        if self.is_podman:
            settings["BASE_IMAGE"] = settings["BASE_IMAGE"] or self._bootstrap_debian(scratch)
            # A chroot works inside another container, and only Docker's format has health checks.
            command = ["buildah", "build", "--layers", "--isolation=chroot", "--format=docker"]
        command += [f"--build-arg={name}={value}" for name, value in settings.items() if value]
        subprocess.run([*command, "-f", ROOT / "docker/Dockerfile", "-t", IMAGE, ROOT], check=True)

    def _bootstrap_debian(self, scratch):
        """Makes a base image from Debian's packages, so that no registry is needed."""
        if self("image", "exists", BOOTSTRAPPED_IMAGE, check=False).returncode != 0:
            root, archive = scratch / "debian", scratch / "debian.tar"
            subprocess.run(["debootstrap", "--variant=minbase", "bookworm", root], check=True)
            without = "--exclude=./var/cache/apt/archives/*.deb"
            subprocess.run(["tar", "-C", root, "-cf", archive, without, "."], check=True)
            self("import", archive, BOOTSTRAPPED_IMAGE)
        return BOOTSTRAPPED_IMAGE

    def inspect(self, container):
        return json.loads(self("container", "inspect", container).stdout)[0]

    def is_healthy(self, container):
        """Whether the image's own health check passes."""
        if self.is_podman:
            # Podman leaves the schedule to systemd, which may not be running.
            return self("healthcheck", "run", container, check=False).returncode == 0
        return self.inspect(container)["State"]["Health"]["Status"] == "healthy"

    def logs(self, container):
        done = self("logs", container)
        return done.stdout + done.stderr

    def exit_status(self, container):
        """Waits for the container to end."""
        return int(self("wait", container).stdout)
