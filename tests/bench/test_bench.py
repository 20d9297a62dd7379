import json

import pytest

PAGES_MOVED = 2 * 64 * 1024 * 1024 // 4096


@pytest.mark.slow
def test_a_case_reports_its_baseline_and_reuses_its_memory(sluice_command, bin_dir):
    done = sluice_command("bench", "--quick", "--json", "--only", "pushpull_64mib")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)["pushpull_64mib"]
    assert result["seconds"] > 0
    assert list(result["baselines"]) == ["tcp_1", "tcp_streamed"]
    if b"__asan_init" in (bin_dir / "sluice").read_bytes():
        pytest.skip("AddressSanitizer holds freed memory back, so its page faults say nothing")
    assert result["page_faults"] < PAGES_MOVED / 10


def test_an_unknown_case_is_refused_with_the_list(sluice_command):
    done = sluice_command("bench", "--only", "put")
    assert done.returncode != 0
    assert "put_64mib" in done.stderr
