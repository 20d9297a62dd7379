"""SLUICE_MIXED_SEEDS=FIRST:END runs other seeds than the first ten."""

import os

import pytest
from mixed_cluster_run import MixedClusterRun
from mixed_run import MixedRun

SEEDS = range(*map(int, os.environ.get("SLUICE_MIXED_SEEDS", "0:10").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_every_operation_and_fault_together(seed, sluice, start_site, relay, folder):
    MixedRun(seed, sluice, start_site, relay, folder).run(operations=40)


@pytest.mark.parametrize("seed", SEEDS[: (len(SEEDS) + 1) // 2])
def test_the_same_with_backups_and_resizes(seed, sluice, start_site, relay, folder):
    MixedClusterRun(seed, sluice, start_site, relay, folder).run(operations=30)
