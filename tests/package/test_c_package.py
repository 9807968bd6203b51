"""A C program outside the checkout builds against each kind of installation, by pkg-config."""

import re

import pytest

C99 = ("cc", "-std=c99", "-pedantic-errors", "-Wall", "-Wextra", "-Werror")
KINDS = {
    "static": (),
    "shared": ("-DBUILD_SHARED_LIBS=ON",),
    "no-openmp": ("-DSPLITFUSE_WITH_OPENMP=OFF", "-DCMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON"),
}

# Work that is worth three threads gives the same bits on the calling thread and on a host's pool.
THREADS = """
#include <splitfuse.h>
#include <string.h>

static float q[64][4][32], kv[1][2][2048][32], out[2][64][4][32];

static void backwards(void* most, int count, splitfuse_task task, void* task_context) {
  if (count > *(int*)most) *(int*)most = count;
  while (count > 0) task(task_context, --count);
}

int main(void) {
  int32_t q_len = 64, kv_len = 2048;
  int most = 0;
  const splitfuse_view queries = SPLITFUSE_VIEW(q, SPLITFUSE_FLOAT32, 64, 4, 32);
  const splitfuse_view keys = SPLITFUSE_VIEW(kv, SPLITFUSE_FLOAT32, 1, 2, 2048, 32);
  const splitfuse_batch batch = {.struct_size = sizeof batch,
                                 .q_lens = SPLITFUSE_VIEW(&q_len, SPLITFUSE_INT32, 1),
                                 .kv_lens = SPLITFUSE_VIEW(&kv_len, SPLITFUSE_INT32, 1)};
  splitfuse_kv_cache* cache;
  for (int key = 0; key < 2048; ++key) kv[0][0][key][0] = kv[0][1][key][0] = (float)key;
  if (splitfuse_kv_cache_wrap(&keys, &keys, NULL, &cache) || splitfuse_set_num_threads(3)) return 1;
  for (int round = 0; round < 2; ++round) {
    const splitfuse_view result = SPLITFUSE_VIEW(out[round], SPLITFUSE_FLOAT32, 64, 4, 32);
    if (splitfuse_attention(&queries, cache, &batch, &result, NULL, NULL)) return 2;
    if (splitfuse_set_parallel_for(backwards, &most)) return 3;
  }
  if (most != 3 || (int)out[0][63][3][0] != 1023) return 4;
  return memcmp(out[0], out[1], sizeof out[0]) == 0 ? 0 : 5;
}
"""


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def prefix(run, source, kind, tmp_path_factory):
    """An installation that has been moved since, and whose build folder is gone."""
    build, folder = source / f"build/c-{kind}", tmp_path_factory.mktemp(kind)
    run("cmake", "-GNinja", "-S", source, "-B", build, "-DCMAKE_INSTALL_LIBDIR=lib", *KINDS[kind])
    run("cmake", "--build", build)
    run("cmake", "--install", build, "--prefix", folder / "before")
    run("rm", "-r", build)
    return (folder / "before").rename(folder / "after")


@pytest.fixture
def compile_c(run, prefix, tmp_path):
    def compile_c(text):
        (tmp_path / "program.c").write_text(text)
        search = f"PKG_CONFIG_PATH={prefix}/lib/pkgconfig"
        flags = run("env", search, "pkg-config", "--cflags", "--libs", "splitfuse").split()
        program = tmp_path / "program"
        run(*C99, tmp_path / "program.c", *flags, f"-Wl,-rpath,{prefix}/lib", "-o", program)
        return program

    return compile_c


def test_the_first_example(run, source, kind, compile_c):
    example = re.search(r"```c\n(.*?)```", (source / "docs/c-api.md").read_text(), re.DOTALL)[1]
    program = compile_c(example)
    assert run(program) == "9.5\n"
    assert bool(re.search(r"lib[gi]?omp", run("ldd", program))) == (kind != "no-openmp")


def test_a_hosts_threads(run, compile_c):
    run(compile_c(THREADS))


def test_every_declared_function_is_defined(run, prefix, compile_c):
    header = (prefix / "include/splitfuse.h").read_text()
    names = set(re.findall(r"\b(splitfuse_\w+)\(", header))
    table = ", ".join(f"(Function){name}" for name in names)
    assert len(names) > 50
    compile_c(
        "#include <splitfuse.h>\ntypedef void (*Function)(void);\n"
        f"Function all[] = {{{table}}};\nint main(void) {{ return 0; }}\n"
    )


def test_the_llama_plugin_is_installed_and_stands_alone(run, prefix):
    libraries = run("ldd", "-r", prefix / "lib/libggml-splitfuse.so")
    assert not re.search(r"lib[gi]?omp|libsplitfuse|undefined", libraries)


def test_find_package_from_c(run, prefix, kind, tmp_path):
    (tmp_path / "program.c").write_text(THREADS)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(program C CXX)\n"
        "find_package(splitfuse REQUIRED)\nadd_executable(program program.c)\n"
        "target_link_libraries(program splitfuse::splitfuse)"
    )
    options = (f"-DCMAKE_PREFIX_PATH={prefix}", *KINDS[kind])
    run("cmake", "-GNinja", "-S", tmp_path, "-B", tmp_path / "build", *options)
    run("cmake", "--build", tmp_path / "build")
    run(tmp_path / "build/program")
