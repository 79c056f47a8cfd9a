"""psctl plan, against what the caches and a server really take."""

import json
import os

import numpy as np
import pytest
from programs import BUILD, PSCTL, run

DEVICE = os.environ.get("PSD_TEST_DEVICE", "cpu")
# A GPU maps memory 2 MiB at a time, so its tables must be larger.
SCALE, BATCH = (1, 1024) if DEVICE == "cpu" else (16, 8192)


def plan(*words):
    return {tier["tier"]: tier for tier in json.loads(run(PSCTL, "plan", "--json", *words))}


@pytest.mark.parametrize(
    ("rows", "width", "optimizer"), [(102400, 32, "adam"), (409600, 16, "rowwise-adagrad")]
)
def test_the_planned_memory_holds_the_planned_rows(cluster, rows, width, optimizer):
    rows *= SCALE
    table = (f"--width={width}", f"--optimizer={optimizer}")
    tiers = plan(*table, f"--rows={rows}", f"--batch={BATCH}", "--device-rows=20%", "--shards=2")
    assert (tiers["device"]["rows"], tiers["host"]["rows"]) == (rows // 5, rows // 4)
    ctl = cluster(2)
    ctl("create", "t", *table)
    budgets = tiers["device"]["total_bytes"], tiers["host"]["total_bytes"]
    program = BUILD / "tests/bin/fill-caches"
    cached = run(program, ctl.servers, "t", rows, BATCH, 2, *budgets, DEVICE).split()
    for name, count in zip(("device", "host"), cached, strict=True):
        assert int(count) == pytest.approx(tiers[name]["rows"], rel=0.05)
    for server in ctl.json("status")["servers"]:
        assert server["memory_bytes"] == pytest.approx(tiers["server"]["table_bytes"], rel=0.05)


@pytest.mark.parametrize("rows", [3000, 67000, 134000, 150000, 270000, 1000000])
def test_the_servers_memory_is_planned_where_the_index_outweighs_the_rows(cluster, folder, rows):
    ctl = cluster(1)
    np.arange(rows, dtype=np.uint64).tofile(folder / "key")
    np.ones(rows, np.float32).tofile(folder / "emb_vector")
    ctl("load", "t", folder, "--optimizer=sgd")
    planned = plan("--width=1", "--optimizer=sgd", f"--rows={rows}")["server"]["table_bytes"]
    assert ctl.json("status")["servers"][0]["memory_bytes"] == pytest.approx(planned, rel=0.05)


def test_defaults_and_limits():
    tiers = plan("--rows=10K", "--width=4")
    assert (tiers["device"]["rows"], tiers["host"]["rows"]) == (8192, 1808)
    for words, message in [
        ("--rows=1M", "needs --rows and --width"),
        ("--rows=1M -w4 --device-rows=101%", "from 0% to 100%"),
        ("--rows=1M -w4 --batch=1M --slots=4096", "at most"),
        ("--rows=100G -w4", "under 2^31 rows"),
    ]:
        assert message in run(PSCTL, "plan", *words.split(), status=1)
