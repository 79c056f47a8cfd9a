"""psctl load, on files that people and other programs wrote."""

import gzip
import json
import signal
import struct
import subprocess

import numpy as np
import pytest
from programs import DEADLINE_S, ENV, PSCTL, wait_until
from safetensors.numpy import save_file

CLEAN = "1\t0.5 -1.25\n20\t3 4e-05\n300\t0 7\n"
MANY = "".join(f"{key}\t{key} 0.5\n" for key in range(300000))


@pytest.fixture
def path(folder):
    return folder / "rows.txt"


def write(path, data):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def snapshot(ctl):
    return ctl("tables"), ctl("checkpoint", "list"), ctl.rows("t", "--live")


def test_other_spellings_give_the_same_rows(ctl, path):
    spaced = CLEAN.replace("\t", " ")
    for number, text in enumerate(
        [
            *(spaced.replace(" ", gap) for gap in (",", ", ", ";", "\t", "|", "   ")),
            CLEAN.replace(" ", ","),
            CLEAN.replace("\n", "\r\n"),
            CLEAN.replace("\n", "\r"),
            CLEAN.rstrip().upper(),
            "\ufeff" + CLEAN,
            "\n" + CLEAN.replace("\n", " \n\n,,\n# note\n"),
            "Embeddings 2024\n\nKEY\tV0 V1\n" + CLEAN,
            ",0,1\n" + spaced.replace(" ", ","),
            'key,vector\n1,"[0.5, -1.25]"\n"20","[3, .00004]"\n300.0,"[0, +7.]"\n',
            "1.000e+00 0.5 -1.25\n2E1 3 4e-05\n3.00e+02 0 7\n",
            "20 9 9\n5 1 1\n5 deleted\n" + CLEAN,
            gzip.compress(CLEAN[:9].encode()) + gzip.compress(CLEAN[9:].encode()),
        ]
    ):
        ctl("load", f"t{number}", write(path, text))
        assert ctl.rows(f"t{number}") == CLEAN.splitlines(), text


def test_a_decimal_comma_is_never_guessed(ctl, path):
    for text in ("1;0,5;-1,25\n", '1,"0,5","-1,25"\n', "1\t0,5 -1,25\n"):
        assert "--decimal-comma" in ctl.error("load", "t", write(path, text))
        ctl("load", "t", path, "--decimal-comma")
        assert ctl.rows("t") == ["1\t0.5 -1.25"]
    assert "--decimal-comma" in ctl.error("load", "t", write(path, "1;0,5\n"))


def test_a_bad_file_is_named_and_changes_nothing(ctl, path):
    ctl("load", "t", write(path, CLEAN), "--padding-key=99999999")
    before = snapshot(ctl)
    for text, message in [
        (MANY + "7 1 x\n", 'rows.txt:300001: "x" is not a finite'),
        (CLEAN + "7 1\n", "rows.txt:4: the row has 1 values, not 2"),
        (CLEAN + "7\n", "rows.txt:4: the key has no values"),
        (CLEAN + "7 1 nan\n", '"nan" is not a finite'),
        (CLEAN + "7 1 1e39\n", '"1e39" is not a finite'),
        (CLEAN + "Total 1 2\n", 'rows.txt:4: "Total" is not a key'),
        (CLEAN + ",1,2,3\n", "rows.txt:4: the first cell"),
        (CLEAN + "99999999 1 2\n", "padding key"),
        ("0x1f 1 2\n" + CLEAN, 'rows.txt:1: "0x1f" is not a key'),
        ("apple 1 2\npear 3 4\n", 'rows.txt:1: "apple" is not a key'),
        ("#N/A 1 2\n" + CLEAN, 'rows.txt:1: "#N/A" is not a key'),
        ("about 7 1 2\n" + CLEAN, 'rows.txt:1: "about" is not a key'),
        ("1.23457E+11 1 2\n", "is not a key"),
        ("9007199254740993.0 1 2\n", "is not a key"),
        ("a,b,key\n0,0,7\n", "the keys must be the first column"),
        ("18446744073709551616 1 2\n", "is not a key"),
        (",key,v\n0,7,0.5\n", "the keys must be the first column"),
        ("7 1 2 3\n", "give --state"),
        ("7" + " 1" * 20000, "more than 12288 values"),
        ("7 " + "1" * (5 << 20), "longer than 4 MiB"),
        (CLEAN.encode("utf-16"), "UTF-16"),
        (gzip.compress(MANY.encode(), 1)[:-20], "cut short"),
    ]:
        assert message in ctl.error("load", "t", write(path, text))
    assert "negative" in ctl.error("load", "t", write(path, "7 1 2 -3\n"), "--state")
    assert "width 2, not 3" in ctl.error("load", "t", write(path, CLEAN), "--width=3")
    ctl.error("load", "new", write(path, MANY + "x"))
    ctl.error("load", "t", path, "--replace", "-y")
    assert "absent" in ctl.error("load", "t", path.with_name("absent"))
    assert snapshot(ctl) == before


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_load_changes_nothing(ctl, how):
    ctl("load", "t", "-", stdin=CLEAN)
    command = [PSCTL, "-s", ctl.servers, "load", "t", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, env=ENV) as load:
        print(MANY * 2, file=load.stdin, flush=True)
        wait_until(lambda: ctl.json("status")["servers"][0]["written_rows"] > 1000)
        load.send_signal(how)
        load.stdin.close()
        assert load.wait(DEADLINE_S) == (1 if how == signal.SIGINT else -how)
    assert ctl.rows("t") == CLEAN.splitlines()
    ctl("load", "t", "-", stdin="4 1 1")
    assert len(ctl.rows("t")) == 4


def test_rows_are_merged_unless_the_table_is_replaced(ctl):
    ctl("load", "t", "-", stdin=CLEAN)
    ctl("load", "t", "-", stdin="20 8 9")
    assert ctl.rows("t") == ["1\t0.5 -1.25", "20\t8 9", "300\t0 7"]
    ctl("load", "t", "-", "--replace", "-y", stdin="5 1")
    assert ctl.rows("t") == ["5\t1"]


def test_the_manifest_guards_its_dump(ctl, path):
    ctl("load", "t", "-", stdin=CLEAN)
    ctl("dump", "t", "--state", "-o", path)
    ctl("create", "adam", "-w2", "--optimizer=adam")
    ctl("create", "wide", "-w3")
    assert "holds state of rowwise-adagrad" in ctl.error("load", "adam", path)
    assert "the dump has width 2" in ctl.error("load", "wide", path)
    write(path, path.read_text().split("\n", 1)[1])
    assert "its manifest says 3" in ctl.error("load", "cut", path)

    manifest = path.with_name("rows.txt.manifest.json")
    content = json.loads(manifest.read_text())
    write(manifest, json.dumps(content | {"psd_manifest": 2}))
    assert "version 2" in ctl.error("load", path)
    content["tables"][0]["file"] = "../rows.txt"
    write(manifest, json.dumps(content))
    assert "outside its folder" in ctl.error("load", path)
    write(manifest, "{")
    assert "the manifest is damaged" in ctl.error("load", path)


def test_a_folder_of_paddle_parts(ctl, folder):
    parts = folder / "000 [a]"
    parts.mkdir()
    rows = ["7 3 0 2.1 22 11 -0.21875 9.5625 10 -0.532476 2.40625", "8 -1 0 1 2 1 0.5 0.25"]
    write(parts / "part-000-00000", "")
    write(parts / "part-000-00001.gz", gzip.compress(rows[0].encode()))
    write(parts / "part-001-00000", rows[1] + "\n")
    assert "--format paddle" in ctl.error("load", "t", parts)
    ctl("load", "t", parts, "--format=paddle")
    assert ctl.rows("t", "--format=paddle") == rows
    write(parts / "part-001-00001", rows[1] + " 1 2\n")
    assert "part-001-00001:1: the row has 9 values" in ctl.error("load", "t", parts, "-f", "paddle")


def test_safetensors_of_other_programs(ctl, folder):
    path = folder / "model.safetensors"
    values = np.array([[0.5, -2], [2**-24, 65504]])
    rows = ["0.5 -2", "5.9604645e-08 65504"]
    for dtype in (np.float16, np.float64):
        save_file({"embedding.weight": values.astype(dtype)}, path)
        ctl("load", "numbered", path, "--replace", "-y")
        assert ctl.rows("numbered") == [f"0\t{rows[0]}", f"1\t{rows[1]}"]

    save_file({"keys": np.array([-1, 7], np.int32), "a": values, "b": values[:, 0].copy()}, path)
    assert '"a", "b"' in ctl.error("load", "t", path)
    ctl("load", "t", path, "--tensor=a")
    assert ctl.rows("t") == [f"{2**64 - 1}\t{rows[0]}", f"7\t{rows[1]}"]

    header = b'{"w":{"dtype":"BF16","shape":[1,2],"data_offsets":[0,4]}}'
    ctl("load", "brain", write(path, struct.pack("<Q", len(header)) + header + b"\xc0\x3f\x00\xc0"))
    assert ctl.rows("brain") == ["0\t1.5 -2"]

    before = snapshot(ctl)
    for tensors, message in [
        ({"ids": np.arange(2), "weights": values}, '"ids" may be the keys'),
        ({"keys": np.arange(3), "weights": values}, "has 3 rows, and the weights have 2"),
        ({"weights": np.zeros((2, 3))}, "has width 3, not 2"),
        ({"weights": np.zeros((2, 2, 2))}, "does not have the shape"),
        ({"weights": np.zeros((2, 2), np.int8)}, "is I8"),
        ({"weights": np.full((2, 2), np.inf, np.float16)}, "finite"),
    ]:
        save_file(tensors, path)
        assert message in ctl.error("load", "t", path)
    assert "cut short" in ctl.error("load", "t", write(path, path.read_bytes()[:-1]))
    assert "not a safetensors file" in ctl.error("load", "t", write(path, CLEAN))
    assert snapshot(ctl) == before
