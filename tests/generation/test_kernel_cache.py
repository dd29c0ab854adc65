"""Building, keeping and finding C kernels."""

import os
import shutil

import pytest

from greenroom.backends.hf.native.library import KernelLibrary, NoKernels


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GREENROOM_KERNEL_CACHE", str(tmp_path / "cache"))
    (tmp_path / "gain.h").write_text("#define GAIN 2\n")
    code = '#include "vector.h"\n#include "gain.h"\nint scale(i64 x) { return GAIN * x; }\n'
    (tmp_path / "scale.c").write_text(code)
    return tmp_path / "cache"


def scale(cache, x):
    """As a new process would."""
    return KernelLibrary(cache.with_name("scale.c"), {"scale": "i"}).load().scale(x)


def test_kept_kernels_need_no_compiler_until_a_header_changes(cache, monkeypatch):
    assert scale(cache, 3) == 6
    with monkeypatch.context() as patch:
        patch.setenv("CC", "no-such-compiler")
        assert scale(cache, 4) == 8
        cache.with_name("gain.h").write_text("#define GAIN 5\n")
        with pytest.raises(NoKernels, match="no-such-compiler"):
            scale(cache, 4)
    assert scale(cache, 4) == 20


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda whole: whole[:5000], lambda whole: whole[:999].ljust(len(whole), b"\0")],
    ids=["empty", "cut off", "zeroed"],
)
def test_a_damaged_library_is_rebuilt(cache, monkeypatch, damage):
    scale(cache, 1)
    copy = shutil.copytree(cache, cache.with_name("copy"))  # This process has the first mapped.
    (library,) = copy.iterdir()
    library.write_bytes(damage(library.read_bytes()))
    monkeypatch.setenv("GREENROOM_KERNEL_CACHE", str(copy))
    assert scale(cache, 3) == 6
    monkeypatch.setenv("CC", "no-such-compiler")
    assert scale(cache, 4) == 8


def test_kernels_are_built_where_nothing_can_be_kept(cache, monkeypatch):
    monkeypatch.setenv("GREENROOM_KERNEL_CACHE", os.devnull)
    assert scale(cache, 3) == 6


def test_kernels_built_ahead_serve_with_no_compiler(tmp_path, monkeypatch, capsys):
    from greenroom.backends.hf.native import DECODER_KERNELS
    from greenroom.cli.main import main

    monkeypatch.setenv("GREENROOM_KERNEL_CACHE", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler -O0")  # Unoptimised, so that it is quick.
    assert main(["build-kernels"]) == 1
    assert "no-such-compiler" in capsys.readouterr().err
    monkeypatch.setenv("CC", "cc -O0")
    assert main(["build-kernels"]) == 0
    assert "decoder-portable-" in capsys.readouterr().out
    monkeypatch.setenv("CC", "no-such-compiler -O0")
    assert DECODER_KERNELS.load().vector_lanes() in (4, 8, 16)
