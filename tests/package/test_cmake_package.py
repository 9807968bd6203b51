"""A C++ project builds the example against splitfuse, with no Python to be found."""

import re

import pytest

CONFIGURE = (
    "cmake",
    "-GNinja",
    "-DCMAKE_BUILD_TYPE=Release",
    "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON",
    "-DCMAKE_DISABLE_FIND_PACKAGE_Python3=ON",
)
WITHOUT_MPI = "-DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON"


@pytest.fixture(scope="module")
def prefix(run, source, tmp_path_factory):
    """An installation that has been moved since, and whose build folder is gone."""
    build, folder = source / "build/installed", tmp_path_factory.mktemp("prefix")
    run(*CONFIGURE, "-S", source, "-B", build, "-DSPLITFUSE_WITH_MPI=ON")
    run("cmake", "--build", build)
    run("cmake", "--install", build, "--prefix", folder / "before")
    run("rm", "-r", build)
    return (folder / "before").rename(folder / "after")


@pytest.mark.parametrize("with_mpi", [False, True])
def test_find_package(run, source, prefix, tmp_path, with_mpi):
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", *([] if with_mpi else [WITHOUT_MPI])]
    run(*CONFIGURE, "-S", source / "examples", "-B", tmp_path, *options)
    run("cmake", "--build", tmp_path)
    run(tmp_path / "serving_loop")
    assert (tmp_path / "context_parallel").exists() == with_mpi


def test_a_later_release_satisfies_a_request_for_an_earlier_one(run, prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(old CXX)\n"
        "find_package(splitfuse ${V} REQUIRED)"
    )
    configure = (
        *CONFIGURE,
        "-S",
        tmp_path,
        "-B",
        tmp_path / "build",
        f"-DCMAKE_PREFIX_PATH={prefix}",
    )
    run(*configure, "-DV=0.0.1")
    run(*configure, "-DV=99", fails=True)


def test_add_subdirectory(run, source):
    build = source / "build/vendored"
    options = (f"-DVENDORED={source}", WITHOUT_MPI)
    run(*CONFIGURE, "-S", source / "tests/package/consumer", "-B", build, *options)
    run("cmake", "--build", build)
    run(build / "serving_loop")


def test_a_shared_library_exports_its_api_and_nothing_else(run, source):
    build = source / "build/shared"
    options = ("-DBUILD_SHARED_LIBS=ON", "-DSPLITFUSE_BUILD_EXAMPLES=ON", "-DSPLITFUSE_WITH_MPI=ON")
    run(*CONFIGURE, "-S", source, "-B", build, *options)
    run("cmake", "--build", build)
    run(build / "examples/serving_loop")

    def defined(*arguments):
        lines = run("nm", "--demangle", "--defined-only", *arguments).splitlines()
        return {line.split(maxsplit=2)[2]: line.split()[1] for line in lines if " " in line}

    exported = defined("--dynamic", build / "src/libsplitfuse.so.0.1")
    assert "typeinfo for splitfuse::Error" in exported
    public = re.compile(r"((typeinfo|typeinfo name|vtable) for )?splitfuse(::(?!detail)|_)")
    assert [name for name in exported if not public.match(name) or "::State::" in name] == []
    objects = defined(*build.glob("src/CMakeFiles/splitfuse_objects.dir/*/*.o"))
    functions = {name for name, kind in objects.items() if kind == "T" and public.match(name)}
    assert functions - exported.keys() == set()
