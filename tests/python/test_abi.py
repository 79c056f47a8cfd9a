"""The ctypes declarations against psd.h, by asking the C compiler."""

import ctypes
import re

from support import ROOT, python

from psd import _abi

HEADER = (ROOT / "include/psd.h").read_text() + (ROOT / "python/shim.h").read_text()


def test_structs_and_constants_match_the_header():
    checks = [
        f"PSD_{name} == {getattr(_abi, name)}" for name in ("PYTHON_ENOMEM", "MAX_SLOTS", "NEVER")
    ]
    for prefix, names in ("MODE_", _abi.MODES), ("", _abi.OPTIMIZERS), ("INIT_", _abi.INITIALIZERS):
        checks += [
            f"PSD_{prefix}{name.upper().replace('-', '_')} == {number}"
            for number, name in enumerate(names)
        ]
    for name, struct in _abi.STRUCTS.items():
        checks.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        for member, _ in struct._fields_:
            field = getattr(struct, member)
            checks.append(f"offsetof({name}, {member}) == {field.offset}")
            checks.append(f"sizeof((({name} *)0)->{member}) == {field.size}")
    checks += [
        f"sizeof(psd_python_{n.lower()}) == {getattr(_abi, n).size}" for n in ("BAGS", "GRADIENT")
    ]
    source = HEADER + "".join(f'_Static_assert({check}, "{check}");\n' for check in checks)
    python("-fsyntax-only", f"-I{ROOT}/include", "-xc", "-", program="cc", input=source)


def test_functions_take_arguments_of_the_sizes_that_the_header_gives():
    sizes = {"bool": 1, "uint32_t": 4, "float": 4, "psd_optimizer_kind": 4}
    for name, (_, *types) in _abi.FUNCTIONS.items():
        declared = re.search(rf"PSD_API [^;(]*\b{name}\(([^;]*)\);", HEADER)[1]
        arguments = re.sub(r"\(void \*, [^)]*\)", "", declared).split(",")
        expected = [8 if "*" in a else sizes.get(a.split()[0], 8) for a in arguments if a != "void"]
        assert list(map(ctypes.sizeof, types)) == expected, name
