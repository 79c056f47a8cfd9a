"""What is installed and packaged, as programs outside the checkout meet it."""

import gzip
import re
import shlex
import shutil
from pathlib import Path

import pytest
from programs import BUILD, PSCTL, ROOT, Ctl, need, run

TRAINER = Path(__file__).with_name("trainer.c")
UNITS = ROOT / "deploy/systemd"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation that was then moved."""
    parent = tmp_path_factory.mktemp("install")
    run("cmake", "--install", BUILD, "--prefix", parent / "first")
    return (parent / "first").rename(parent / "moved")


def check_it_trains(program, ctl, **options):
    run(program, ctl.servers, "default", 0, stdin="table t 2\npush 5 5 9\n", **options)
    assert ctl.rows("t") == ["5\t-2 -2", "9\t-1 -1"]


def test_a_program_builds_with_cmake(prefix, folder, ctl):
    shutil.copy(TRAINER, folder)
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(outside C)\nfind_package(psd 0.1 REQUIRED)\n"
        "add_executable(outside trainer.c)\ntarget_link_libraries(outside psd::psd)\n"
    )
    run("cmake", "-S", folder, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", folder / "build")
    check_it_trains(folder / "build/outside", ctl)


def check_pkg_config(prefix, folder, ctl, static):
    search = next(prefix.glob("**/psd.pc")).parent
    query = ["pkg-config", "--cflags", "--libs", "psd"] + ["--static"] * static
    flags = shlex.split(run(*query, env={"PKG_CONFIG_PATH": str(search)}))
    flags = ["-l:libpsd.a" if static and flag == "-lpsd" else flag for flag in flags]
    strict = ["-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    run("cc", *strict, shutil.copy(TRAINER, folder), "-o", folder / "outside", *flags)
    env = {} if static else {"LD_LIBRARY_PATH": str(search.parent)}
    check_it_trains(folder / "outside", ctl, env=env)


def test_a_program_links_the_static_library(prefix, folder, ctl):
    check_pkg_config(prefix, folder, ctl, static=True)


def test_the_library_has_a_soname_and_only_the_public_symbols(prefix):
    library = next(prefix.glob("**/libpsd.so"))
    dynamic = run("readelf", "--dynamic", library)
    assert "[libpsd.so.0]" in dynamic
    assert not re.search("jemalloc|microhttpd|systemd|inih|jansson|libcuda", dynamic)
    exported = run("nm", "--dynamic", "--defined-only", "--just-symbols", library).split()
    declared = re.findall(r"^PSD_API .*?(\w+)\(", (prefix / "include/psd.h").read_text(), re.M)
    assert sorted(exported) == sorted(declared)


def test_every_command_has_a_man_page(prefix):
    commands = re.findall(r"^  (\w[\w -]*\w)  +[A-Z]", run(PSCTL, "--help"), re.M)
    assert "checkpoint restore" in commands
    for name in ["psd", "psctl"] + [f"psctl-{c.replace(' ', '-')}" for c in commands]:
        page = gzip.decompress((prefix / f"share/man/man1/{name}.1.gz").read_bytes()).decode()
        assert f".SH NAME\n{name} " in page
        assert "\\-\\-help" in page


@pytest.mark.parametrize("unit", ["psd.service", "psd@.service"])
def test_systemd_accepts_and_rates_the_unit(prefix, folder, unit):
    analyze = need("systemd-analyze")
    path = folder / unit
    path.write_text(
        re.sub("(?m)^(Exec.*)=psd ", rf"\1={prefix}/bin/psd ", (UNITS / unit).read_text())
    )
    quiet = run("sh", "-c", '"$@" 2>&1', "-", analyze, "verify", "--man=no", path)
    assert "psd" not in quiet
    run(analyze, "security", "--offline=true", "--threshold=20", path)


def test_the_two_units_differ_only_in_the_name():
    plain = (UNITS / "psd.service").read_text()
    template = (UNITS / "psd@.service").read_text()
    assert re.sub("[ -]%i", "", template).replace("%i", "psd") == plain
    address = re.search("--socket (.*)", plain)[1]
    assert f'PSD_DEFAULT_SERVERS "unix:{address}"' in (ROOT / "include/psd.h").read_text()


def test_the_alert_rules():
    run(need("promtool"), "test", "rules", Path(__file__).with_name("alerts_test.yml"))


def test_the_packages(folder, start):
    need("dpkg-shlibdeps")
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder, cwd=folder)
    packages = {path.name.split("_")[0]: path for path in folder.glob("*.deb")}
    assert sorted(packages) == ["libpsd-dev", "libpsd0", "psd-server", "psd-tools"]
    for name, path in packages.items():
        run("dpkg-deb", "--extract", path, folder / "root")
        notice = (folder / f"root/usr/share/doc/{name}/copyright").read_text()
        assert "Redistributions in binary form" in notice
        assert not re.search("cuda|nvidia", run("dpkg-deb", "--field", path, "Depends"))
    assert "ldconfig" in run("dpkg-deb", "--info", packages["libpsd0"], "triggers")
    assert "libjemalloc" in run("dpkg-deb", "--field", packages["psd-server"], "Depends")
    assert (folder / "root/usr/lib/systemd/system/psd.service").exists()
    config = folder / "root/etc/psd/psd.conf"
    daemon = start("--config", config, program=folder / "root/usr/bin/psd")
    assert " up " in run(folder / "root/usr/bin/psctl", "-s", daemon.address, "status")
    check_pkg_config(folder / "root/usr", folder, Ctl(daemon), static=False)
