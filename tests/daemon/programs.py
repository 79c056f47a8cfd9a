"""Fixtures that run the real psd and psctl, from the build folder that PSD_BUILD names."""

import json
import os
import re
import select
import shutil
import signal
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("PSD_BUILD", ROOT / "build")).resolve()
PSD = BUILD / "bin/psd"
PSCTL = BUILD / "bin/psctl"
DEADLINE_S = 60
INHERITED = ("PSD_SERVERS", "PSD_KEY_FILE", "NOTIFY_SOCKET", "WATCHDOG_USEC", "STATE_DIRECTORY")
ENV = {name: value for name, value in os.environ.items() if name not in INHERITED}


def run(*command, status=0, stdin="", env=None, **options):
    """Returns standard output after a success, and standard error after the expected failure."""
    done = subprocess.run(
        [str(word) for word in command],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=DEADLINE_S,
        env=ENV | (env or {}),
        check=False,
        **options,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert not re.search("Sanitizer|runtime error", done.stderr), done.stderr
    return done.stderr if status else done.stdout


def need(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def read_line(stream):
    assert select.select([stream], [], [], DEADLINE_S)[0]
    return stream.readline()


class Daemon:
    def __init__(self, log, arguments, program=PSD, env=None, **options):
        self.log = log
        with log.open("a") as errors:
            self.process = subprocess.Popen(
                [program, *map(str, arguments)],
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env=ENV | (env or {}),
                **options,
            )

    def await_ready(self):
        words = read_line(self.process.stdout).split()
        assert words[:1] == ["ready"], self.log.read_text()
        self.address = words[1]
        self.metrics = words[3] if len(words) > 2 else None

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        self.process.stdout.close()
        return self.process.wait(DEADLINE_S)

    def reload(self, expected):
        before = self.log.read_text().count(expected)
        self.process.send_signal(signal.SIGHUP)
        wait_until(lambda: self.log.read_text().count(expected) > before)

    def http(self, path, method="GET"):
        request = urllib.request.Request(f"http://{self.metrics}{path}", method=method)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(request, timeout=DEADLINE_S) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def samples(self):
        lines = (line for line in self.http("/metrics")[1].splitlines() if line[0] != "#")
        return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines)}


class Ctl:
    """psctl, aimed at some daemons."""

    def __init__(self, *daemons):
        self.daemons = daemons
        self.servers = ",".join(daemon.address for daemon in daemons)

    def __call__(self, *words, **options):
        return run(PSCTL, "-s", self.servers, *words, **options)

    def json(self, *words, **options):
        return json.loads(self("--json", *words, **options))

    def error(self, *words, **options):
        return self(*words, status=1, **options)

    def rows(self, *words):
        return sorted(self("dump", *words).splitlines())


class Trainer:
    """The program of trainer.c, which takes a command a line."""

    def __init__(self, servers, job, mode):
        self.process = subprocess.Popen(
            [BUILD / "tests/bin/scripted-trainer", servers, job, str(mode)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=ENV,
        )

    def __call__(self, *commands):
        for command in commands:
            print(command, file=self.process.stdin, flush=True)
            assert read_line(self.process.stdout) == "ok\n"
        return self

    def close(self):
        self.process.communicate(timeout=DEADLINE_S)
        assert self.process.returncode == 0


@pytest.fixture
def folder():
    """Its path is short enough for a socket, unlike that of pytest's own."""
    with tempfile.TemporaryDirectory(prefix="psd-") as name:
        yield Path(name)


@pytest.fixture
def start(folder):
    """Starts daemons, each in a new data folder unless it is given one or None."""
    daemons = []

    def start_one(*arguments, data="", ready=True, **options):
        name = f"server{len(daemons)}"
        place = [] if data is None else ["--data-dir", folder / (data or name)]
        daemons.append(Daemon(folder / f"{name}.log", [*place, *arguments], **options))
        if ready:
            daemons[-1].await_ready()
        return daemons[-1]

    yield start_one
    running = [daemon for daemon in daemons if daemon.process.returncode is None]
    assert not [daemon.log.read_text() for daemon in running if daemon.stop() != 0]


@pytest.fixture
def cluster(start):
    return lambda count=1: Ctl(*(start("--metrics=off", "--threads=1") for _ in range(count)))


@pytest.fixture
def ctl(cluster):
    return cluster(2)


@pytest.fixture
def train(start):
    trainers = []

    def start_one(ctl, job="default", mode=0):
        trainers.append(Trainer(ctl.servers, job, mode))
        return trainers[-1]

    yield start_one
    for trainer in trainers:
        trainer.process.kill()
        trainer.process.wait()
