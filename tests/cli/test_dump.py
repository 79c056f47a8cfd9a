"""psctl dump, and what load makes of its files."""

import json
import resource
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

GOLDEN = Path(__file__).with_name("golden")
RESERVED = [0, 2**63 - 1, 2**63, *range(2**64 - 4, 2**64)]


def fill(ctl, folder, width, count, name="t"):
    """Loads an Adagrad table of floats of every magnitude, and returns its arrays in key order."""
    random = np.random.default_rng(width)
    keys = np.concatenate(
        [np.array(RESERVED, np.uint64), random.integers(2**64, size=count, dtype=np.uint64)]
    )
    state = random.integers(0x7F800000, size=(len(keys), width), dtype=np.uint32)
    weights = state[::-1] | state << np.uint32(31)
    arrays = {
        "keys": np.sort(keys),
        "weights": weights.view(np.float32),
        "state": state.view(np.float32),
    }
    save_file(arrays, folder / "in.safetensors")
    ctl("load", name, folder / "in.safetensors", "--optimizer=adagrad")
    return arrays


def check_rows(arrays, keys, **columns):
    order = np.argsort(keys.view(np.uint64))
    assert keys[order].tobytes() == arrays["keys"].tobytes()
    for name, values in columns.items():
        assert values.dtype == np.float32
        assert values[order].tobytes() == arrays[name].tobytes()


@pytest.mark.parametrize(
    ("width", "count"), [(1, 70000), (3, 50), (17, 50), (129, 50), (4096, 150)]
)
def test_text_and_safetensors_keep_every_bit(ctl, folder, width, count):
    arrays = fill(ctl, folder, width, count)
    ctl("dump", "t", "--state", "-o", folder / "t.txt")
    keys, values = zip(*(line.split("\t") for line in (folder / "t.txt").open()), strict=True)
    values = (
        np.array(" ".join(values).split(), np.float64).astype(np.float32).reshape(len(keys), -1)
    )
    check_rows(
        arrays, np.array(keys, np.uint64), weights=values[:, :width], state=values[:, width:]
    )

    ctl("dump", "t", "--state", "-o", folder / "t.safetensors")
    check_rows(arrays, **load_file(folder / "t.safetensors"))

    for name in ("t.txt", "t.safetensors"):
        ctl("load", name, folder / name)
        assert ctl("digest", name) == ctl("digest", "t")


def test_the_hugectr_pair(ctl, folder):
    arrays = fill(ctl, folder, 5, 100)
    out = folder / "model"
    ctl("dump", "t", "--format=hugectr", "-o", out)
    weights = np.fromfile(out / "emb_vector", "<f4").reshape(-1, 5)
    check_rows(arrays, np.fromfile(out / "key", "<i8"), weights=weights)
    ctl("load", "copy", out)
    (out / "manifest.json").unlink()
    ctl("load", "bare", out)
    assert ctl.rows("copy") == ctl.rows("bare") == ctl.rows("t")
    (out / "emb_vector").write_bytes(weights.tobytes()[:-4])
    assert "not 107 rows of width 5" in ctl.error("load", "t", out)


@pytest.mark.parametrize("name", ["ctr.txt", "ctr.paddle", "ctr.safetensors"])
def test_golden_files_load_and_are_written_again(ctl, folder, name):
    ctl("load", "ctr", GOLDEN / name)
    assert ctl.rows("ctr", "--state") == [
        "7\t22 11 -0.21875 10 -0.532476 3 2.1 9.5625 2.40625 1",
        "8\t2 1 0.0075 0 0 4 1.1 0.0225 0 0",
    ]
    ctl("dump", "ctr", "--state", "-o", folder / name)
    if name.endswith("safetensors"):
        assert load_file(folder / name).keys() == load_file(GOLDEN / name).keys()
    else:
        assert sorted((folder / name).open()) == sorted((GOLDEN / name).open())


def test_keys_that_are_not_yet_admitted_stay_out(ctl, train, folder):
    ctl("create", "t", "-w1", "--admit-after=2")
    train(ctl)("table t", "push 1 2", "push 2 3").close()
    ctl("dump", "t", "-o", folder / "t.safetensors")
    assert list(load_file(folder / "t.safetensors")["keys"]) == [2]


def test_paddle_days_convert_to_steps(ctl):
    rows = ["1 3 0 1 2 1 0.5 1", "2 3 4 1 2 1 0.5 1"]
    paddle = ("--format=paddle", "--steps-per-day=100")
    ctl("load", "t", "-", *paddle, stdin="\n".join(rows))
    assert ctl.rows("t", *paddle) == rows
    assert ctl.json("shrink", "t", "--max-unseen=399", "-n")["deleted"] == 1
    assert ctl.json("shrink", "t", "--max-unseen=400", "-n")["deleted"] == 0


def test_json_lines(ctl):
    ctl("load", "t", "-", "--state", "--optimizer=rowwise-adagrad", stdin="-1 0.1 2 1e-07")
    row = {"key": str(2**64 - 1), "weights": [0.1, 2], "state": [1e-7]}
    assert ctl.json("dump", "t", "--state") == row


def test_the_manifest_tells_the_step_and_the_slots(ctl, train, folder):
    train(ctl)("table t 1", "add 1000", "push 1", "push 2", "checkpoint two", "push 3").close()
    manifest = ctl.json("dump", "t", "--checkpoint=two", "-o", folder / "t.safetensors")
    with safe_open(folder / "t.safetensors", "numpy") as file:
        assert json.loads(file.metadata()["psd"]) == manifest
        assert sorted(file.get_tensor("keys")) == [1001, 1002]
    [table] = manifest["tables"]
    assert (manifest["step"], manifest["checkpoint_name"], table["rows"]) == (2, "two", 2)
    assert table["slot_constants"] == ["1000"]
    assert table["missing_key"] == {"evaluation": "zeros", "training": "initializer"}

    ctl("dump", "t", "--state", "-o", folder / "t.txt")
    ctl("load", folder / "t.txt", "--job=other")
    assert ctl.json("describe", "t", "--job=other") == ctl.json("describe", "t")


@pytest.mark.parametrize("form", ["text", "safetensors", "hugectr"])
def test_all_tables_go_into_one_folder(ctl, folder, form):
    tables = ["../up", "%2", ".hidden", "plain", "é x"]
    for number, name in enumerate(tables):
        ctl("load", name, "-", stdin=f"{number} {number} 1")
    ctl("create", "empty", "-w7")
    ctl("dump", "-f", form, "-o", f"{folder}/all/")
    assert len(list((folder / "all").iterdir())) == 7
    assert "not an empty folder" in ctl.error("dump", "-o", folder / "all")
    ctl("load", folder / "all", "--job=copy")
    for name in [*tables, "empty"]:
        assert ctl.rows(name, "--job=copy") == ctl.rows(name)
    assert [t["name"] for t in ctl.json("load", "plain", folder / "all", "--job=one")] == ["plain"]
    assert 'no table "other"' in ctl.error("load", "other", folder / "all")


@pytest.mark.parametrize("suffix", [".txt", ".safetensors"])
def test_increments_keep_a_serving_cluster_in_step(ctl, cluster, train, folder, suffix):
    serving = cluster(3)
    ctl("create", "t", "-w2", "--optimizer=adam")
    train(ctl)("table t", "push 1 2 3", "push 3 4", "checkpoint a").close()
    ctl("shrink", "t", "--max-unseen=0", "-y")
    train(ctl)("table t", "push 2 5", "checkpoint b", "push 6", "checkpoint c").close()
    full, first, second = (folder / f"{name}{suffix}" for name in "abc")
    ctl("dump", "t", "-c", "a", "--state", "-o", full)
    [table] = ctl.json("dump", "t", "-c", "b", "--since=a", "-o", first)["tables"]
    assert (table["rows"], table["deleted"]) == (2, 1)
    assert "1\tdeleted" in ctl.rows("t", "--since=a")
    ctl("dump", "t", "--since=b", "-o", second)

    serving("load", full)
    assert "each increment in order" in serving.error("load", second)
    assert serving("digest", "t") == ctl("digest", "t", "-c", "a")
    serving("load", first)
    serving("load", second)
    assert serving("digest", "t") == ctl("digest", "t")
    serving("load", second, "--job=partial", "--no-digest")
    assert len(serving.rows("t", "--job=partial")) == 1


def test_a_failed_dump_leaves_the_old_one(ctl, folder):
    fill(ctl, folder, 8, 2000)
    out = folder / "out"
    out.mkdir()
    ctl("dump", "t", "-o", out / "t.txt")
    before = {path: path.read_bytes() for path in out.iterdir()}

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10000, 10000))

    for words in (["t", "-o", out / "t.txt"], ["-f", "safetensors", "-o", out / "all"]):
        assert "too large" in ctl.error("dump", *words, preexec_fn=limit_files)
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    assert "No space left" in ctl.error("dump", "t", "-o", "/dev/full")


def test_a_dump_over_a_private_file_stays_private(ctl, folder):
    ctl("load", "t", "-", stdin="1 1")
    (folder / "private").touch(0o600)
    (folder / "link").symlink_to("private")
    ctl("dump", "t", "-o", folder / "link")
    assert (folder / "private").read_text() == "1\t1\n"
    assert (folder / "private").stat().st_mode & 0o777 == 0o600
    assert ctl.json("load", folder / "link", "--job=other")[0]["name"] == "t"


def test_an_increment_carries_new_and_replaced_tables(ctl, train, folder):
    train(ctl)("table old 1", "push 1", "checkpoint a", "table new 1", "push 2").close()
    ctl("dump", "-c", "a", "--state", "-o", folder / "base")
    ctl("dump", "--since=a", "-o", folder / "more")
    for name in ("base", "more"):
        ctl("load", folder / name, "--job=serving")
    assert ctl.rows("new", "--job=serving") == ["2\t-1"]

    ctl("load", "old", "-", "--replace", "-y", "--optimizer=sgd", stdin="5 5")
    ctl("dump", "old", "--since=a", "-o", folder / "replaced")
    ctl("load", folder / "replaced", "--job=serving")
    assert ctl.rows("old", "--job=serving") == ["5\t5"]


def test_what_a_format_cannot_do_is_refused(ctl, folder):
    ctl("load", "t", "-", stdin="1 1")
    for words, message in [
        ("t -f safetensors", "give --output"),
        ("t -f hugectr", "needs --output"),
        ("", "needs --output"),
        ("t -f paddle", "holds ctr rows"),
        ("t -f hugectr -o x --state", "--state does not go with"),
        ("t -f hugectr -o x --since a", "cannot hold deletions"),
        ("t -f npy", "the format is text, safetensors"),
        ("t -o x.gz", "does not compress"),
        ("absent -o x", '"absent"'),
    ]:
        assert message in ctl.error("dump", *words.split(), cwd=folder)
    assert not list(folder.glob("x*"))
