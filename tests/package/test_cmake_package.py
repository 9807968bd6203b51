"""A C++ project builds the example against splitfuse, with no Python to be found."""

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


@pytest.fixture
def build_example(run, source):
    def build_example(build, example, *options):
        consumer, example = source / "tests/package/consumer", source / "examples" / example
        run(*CONFIGURE, "-S", consumer, "-B", build, f"-DEXAMPLE={example}", *options)
        run("cmake", "--build", build)
        return build / "example"

    return build_example


def test_find_package(run, build_example, prefix, tmp_path):
    run(build_example(tmp_path, "serving_loop.cpp", f"-DCMAKE_PREFIX_PATH={prefix}", WITHOUT_MPI))


def test_find_package_with_mpi(build_example, prefix, tmp_path):
    options = (f"-DCMAKE_PREFIX_PATH={prefix}", "-DCOMPONENTS=mpi")
    assert build_example(tmp_path, "context_parallel.cpp", *options).exists()


def test_add_subdirectory(run, build_example, source):
    # The flags are those of a top-level build, so ccache has the objects.
    options = (f"-DVENDORED={source}", "-DCMAKE_CXX_FLAGS=-Wall -Wextra", WITHOUT_MPI)
    run(build_example(source / "build/vendored", "serving_loop.cpp", *options))
