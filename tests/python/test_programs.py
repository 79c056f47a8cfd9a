"""The examples, the benchmarks and the wheel, run as users run them."""

import gzip
import os
import random
import re
import sys
from pathlib import Path

import pytest
import torch
from conftest import STAGED
from support import ROOT, python

sys.path.insert(0, str(ROOT / "examples"))
import clicks

TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
TINY = "--batch=16", "--width=4", "--warmup=2", "--steps=2", "--shrink=300"


def criteo(count):
    generator = random.Random(0)

    def maybe(cell):
        return cell if generator.random() < 0.7 else ""

    return [
        [str(number % 2)]
        + [maybe(str(generator.randrange(-1, 500))) for _ in range(13)]
        + [maybe(f"{generator.randrange(9) * 0x1C71C71C:08x}") for _ in range(26)]
        for number in range(count)
    ]


def lines(records, separator="\t", end="\n"):
    return "".join(separator.join(cells) + end for cells in records)


def parsed(path):
    (batch,) = clicks.read([path], 100, 0, 0, 1)
    tensors = batch.counts, batch.labels, batch.features.values(), batch.features.offsets()
    return [tensor.tolist() for tensor in tensors]


def test_criteo_files_read_alike_however_they_were_saved(folder):
    records = criteo(20)
    header = ["Label", *(f"I{n}" for n in range(1, 14)), *clicks.FEATURES]
    numbered = [["Id", *header], *([str(n), *cells] for n, cells in enumerate(records))]
    floats = [[c + ".0" if c and i < 14 else c for i, c in enumerate(cells)] for cells in records]
    (folder / "clean").write_text(lines(records))
    (folder / "a.gz").write_bytes(gzip.compress(lines(records).encode()))
    expected = parsed(folder / "clean")
    assert expected[1] == [0, 1] * 10
    assert parsed(folder / "a.gz") == expected
    for text in [
        lines([header, *records], ",", "\r\n"),
        "\ufeffClicks of Monday\n\n" + lines([header, *records], ";") + "\n\n",
        lines(numbered, ","),
        lines(floats).rstrip("\n"),
        re.sub(r"\t+\n", "\n", lines(records).upper()),
    ]:
        (folder / "other").write_bytes(text.encode())
        assert parsed(folder / "other") == expected
    records[4][20] = "zz"
    (folder / "bad").write_text(lines(records))
    with pytest.raises(ValueError, match=r"bad:5: .*zz"):
        parsed(folder / "bad")


def test_quickstart_learns():
    output = python(ROOT / "examples" / "quickstart.py").stdout
    assert float(re.findall(r"loss (\S+)", output)[-1]) < 0.1
    assert "saved 1000 rows" in output


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU for each rank")
def test_dlrm_resumes_from_one_process_under_torchrun(folder):
    (folder / "clicks.tsv").write_text(lines(criteo(65)))  # the last batch leaves a rank empty
    command = ROOT / "examples" / "dlrm.py", "--width=4", f"--servers=local:{folder}/rows"
    assert "step 0 to step 2" in python(*command, "--batch=8", "--steps=2").stdout
    result = python(*TORCHRUN, "--nproc-per-node=2", *command, "--batch=8", folder / "clicks.tsv")
    assert "step 2 to step 6" in result.stdout


@pytest.mark.parametrize(
    ("launcher", "script", "arguments", "expected"),
    [
        ((), "torch_overhead.py", ["--steps=10", "--breakdown"], "psd_step"),
        ((), "torch_dlrm.py", TINY, " 0 new"),
        (TORCHRUN, "torch_exchange.py", [*TINY, "--profile"], "4 all-to-alls"),
        ((), "torch_features.py", ["--sizes=16"], "load dense state"),
    ],
    ids=["overhead", "dlrm", "exchange", "features"],
)
def test_benchmarks_run(launcher, script, arguments, expected):
    assert expected in python(*launcher, ROOT / "bench" / script, *arguments).stdout


@pytest.mark.skipif(not (STAGED.parent / "bin/psd-train-read").exists(), reason="it is not built")
def test_the_benchmark_of_file_formats_runs():
    arguments = "--bin", STAGED.parent / "bin", "--megabytes=1", "--train"
    assert "named slots.gz" in python(ROOT / "bench" / "train_files.py", *arguments).stdout


@pytest.mark.wheel
def test_the_wheel_carries_all_that_it_needs(folder):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    options = {"cwd": folder, "env": environment}
    settings = "-Ccmake.define.PSD_CUDA=OFF", "-Ccmake.build-type=Debug"  # for a quick build
    python("-m", "pip", "wheel", "--no-deps", *settings, ROOT, **options)
    (wheel,) = folder.glob("psd-*-py3-none-manylinux*.whl")
    python("-m", "pip", "install", "--no-deps", "--target=site", wheel, **options)
    environment["PYTHONPATH"] = str(folder / "site")

    assert "saved 1000 rows" in python(ROOT / "examples" / "quickstart.py", **options).stdout
    for program in "psd", "psctl":
        assert (
            program in python("--version", program=folder / "site/bin" / program, **options).stdout
        )
    for file in [*folder.glob("site/psd/bin/*"), *folder.glob("site/psd/lib/*")]:
        needed = re.findall(r"=> (\S+)", python(file, program="ldd").stdout)
        outside = {Path(path).name for path in needed if not path.startswith(str(folder))}
        assert all(re.match(r"lib(c|m|z|gcc_s|stdc\+\+)\.so", name) for name in outside), outside
