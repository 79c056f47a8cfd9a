"""The option table: the file, the flags, and the texts that come from it."""

import pytest
from programs import PSD, ROOT, run

CLEAN = "data_dir = /srv/psd\nmax_memory = 1536M\nlease_timeout = 30s\ninsecure = yes\n"


@pytest.fixture
def check(folder):
    def check_text(text, *flags, status=0):
        path = folder / "psd.conf"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return run(PSD, "--check-config", "--config", path, *flags, status=status)

    return check_text


def test_values_are_read_with_their_units(check):
    lines = check(CLEAN).splitlines()
    for line in ("data_dir = /srv/psd", "max_memory = 1536MiB", "lease_timeout = 30s"):
        assert line in lines
    assert check("\n".join(lines)).splitlines() == lines


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        "# a title\n\n; another\n[psd]\n" + CLEAN.replace("\n", "  # why\n\n   "),
        CLEAN.replace(" = ", ": "),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace(" = ", "\t=\t"),
        'Data-Dir="/srv/psd"\nMAX_MEMORY=1.5 gb\nlease timeout = 0.5MIN\nInsecure = TRUE\n',
    ],
)
def test_other_spellings_mean_the_same(check, text):
    assert check(text) == check(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "\n# x\nmax_memroy = 1G",
            'psd.conf:3: unknown key "max_memroy"; the nearest is max_memory',
        ),
        ("threads = 2\r\nthreads = 3", "psd.conf:2: threads: it is set twice"),
        ("threads = 0", "0 is not from 1 to 256"),
        ("threads = -1", "is not a whole number"),
        ("threads =", "the value is empty"),
        ("max_connections = 1.000", "is not a whole number"),
        ("max_memory = 64", "is not from 8MiB"),
        ("max_memory = 1,5G", "is not a size"),
        ("max_memory = 99999999999999999999T", "too large"),
        ("lease_timeout = 30", "a time with its unit"),
        ("insecure = maybe", "is not yes or no"),
        ("log_level = loud", "is not error, warning"),
        ("metrics = 9471", "neither HOST:PORT nor off"),
        ("My settings\nthreads = 2", 'psd.conf:1: the line is neither "key = value" nor a comment'),
        ("[client]\nthreads = 2", "psd.conf:2: this is under [client]"),
        ('data_dir = "/srv', "the quotes must be around the whole value"),
        ("data_dir = " + "x" * 5000, "psd.conf:1: the line is longer"),
        (CLEAN.encode("utf-16"), "UTF-16"),
        ("listen = 127.0.0.1:0", "insecure"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_mistake_is_named(check, text, message):
    assert message in check(text, status=2)


def test_a_long_value_is_not_cut(check):
    longest = f"data_dir = /{'x' * 4094}"
    assert f"{longest}\n" in check(longest)
    assert "longer than 4095 bytes" in check(f"{longest}x", status=2)


def test_lists_add_up_and_flags_override_the_file(check):
    text = "threads = 2\nlisten = ' unix:/a , unix:/b '\nlisten = unix:/c"
    assert "listen = unix:/a,unix:/b,unix:/c\n" in check(text)
    settings = check(text, "--threads=3", "--listen=unix:/d", "--listen=unix:/e")
    assert "threads = 3\n" in settings
    assert "listen = unix:/d,unix:/e\n" in settings


def test_missing_things_are_named(folder):
    assert "absent.conf" in run(PSD, "--config", folder / "absent.conf", status=2)
    assert "--data-dir" in run(PSD, status=2)


def test_checking_touches_nothing(check, folder):
    check(f"data_dir = {folder}/data")
    assert not (folder / "data").exists()


def test_the_example_and_the_reference_are_current(check):
    example = (ROOT / "conf/psd.conf").read_text()
    assert example == run(PSD, "--example-config")
    assert check(example) == check("")
    assert run(PSD, "--reference") in (ROOT / "docs/operations.md").read_text()
