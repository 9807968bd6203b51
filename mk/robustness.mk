# The C++ tests under other compilers, sanitizers and CPUs, and the fuzzer. No Python is needed.

.PHONY: test-robustness test-clang test-sanitizers test-threads test-aarch64 test-without-avx2 \
	test-other-vendors test-fuzz fuzz fuzz-files sanitized-tree sanitized-build file-fuzzer cpp-test-tools clang-test-tools

FUZZ_SECONDS ?= 1200
# A pattern of instruction sets for the sanitizers to leave out. Each takes minutes to compile.
SANITIZER_SKIPS ?=
# The share of the random cases that run on Arm. All of them take QEMU ten minutes.
ARM_SCALE ?= 0.1

CONFIGURE_TESTS := cmake -S . -G Ninja --log-level=WARNING -DSPLITFUSE_BUILD_TESTS=ON
RUN_TESTS := tests/cpp/splitfuse_tests --gtest_brief=1
RUN_RANK_TESTS := tests/cpp/ranks/splitfuse_thread_rank_tests --gtest_brief=1
# A sanitizer ends the process where an allocation would fail, and an emulator needs an hour for
# the long requests. Neither can count the allocations of a new process.
LIGHT_TESTS := --gtest_filter='-OutOfMemory.*:LongRequest.*:FirstStep.*'
# Old sanitizer runtimes crash at random where the kernel randomises addresses widely.
FIXED_ADDRESSES := $(shell setarch -R true 2>/dev/null && echo setarch -R)
export LSAN_OPTIONS ?= print_suppressions=0
SANITIZER_FLAGS := -O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS -fno-sanitize-recover=all \
	-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-coverage=trace-cmp
FUZZER := $(FIXED_ADDRESSES) build/sanitizers/tests/cpp/fuzz/splitfuse_fuzzer \
	-max_len=256 -len_control=0 -timeout=60 -artifact_prefix=build/sanitizers/
# It adds to the first folder that it is given, and starts from the files in all of them.
FILE_FUZZER := $(FIXED_ADDRESSES) build/sanitizers/tests/cpp/fuzz/splitfuse_file_fuzzer \
	-max_len=4096 -timeout=10 -malloc_limit_mb=64 -artifact_prefix=build/sanitizers/
FILE_SEEDS := tests/python/core/saved_caches

test-robustness: test-sanitizers test-fuzz test-threads test-aarch64 test-without-avx2 test-other-vendors ## Clang, sanitizers, fuzzer, other CPUs

cpp-test-tools:
	@$(APT_INSTALL) g++ cmake ninja-build libgtest-dev

clang-test-tools: cpp-test-tools
	@$(APT_INSTALL) clang libomp-dev libclang-rt-dev

# Not a part of test-robustness, whose sanitizer builds are Clang's too.
test-clang: clang-test-tools ## The C++ tests in a release build by Clang
	$(CONFIGURE_TESTS) -B build/clang -DCMAKE_CXX_COMPILER=clang++
	cmake --build build/clang --target splitfuse_tests
	build/clang/$(RUN_TESTS)

sanitized-tree: clang-test-tools
	$(CONFIGURE_TESTS) -B build/sanitizers -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_BUILD_TYPE=None \
		-DCMAKE_CXX_FLAGS='$(SANITIZER_FLAGS)' -DSPLITFUSE_SKIP_TARGETS='$(SANITIZER_SKIPS)'

file-fuzzer: sanitized-tree
	cmake --build build/sanitizers --target splitfuse_file_fuzzer

sanitized-build: file-fuzzer
	cmake --build build/sanitizers --target splitfuse_tests splitfuse_thread_rank_tests splitfuse_fuzzer

test-sanitizers: sanitized-build ## The C++ tests by Clang, under ASan and UBSan
	SPLITFUSE_TEST_SCALE=0.2 $(FIXED_ADDRESSES) build/sanitizers/$(RUN_TESTS) \
		$(LIGHT_TESTS)$(if $(SANITIZER_SKIPS),':Machine.*')
	SPLITFUSE_TEST_SCALE=0.2 $(FIXED_ADDRESSES) build/sanitizers/$(RUN_RANK_TESTS)

test-fuzz: sanitized-build ## A short seeded run of each fuzzer
	$(FUZZER) -seed=1 -runs=3000 -verbosity=0
	rm -rf build/sanitizers/files && mkdir build/sanitizers/files
	$(FILE_FUZZER) -seed=1 -runs=10000 -verbosity=0 build/sanitizers/files $(FILE_SEEDS)

fuzz: sanitized-build ## Fuzz for FUZZ_SECONDS, keeping the corpus in build/corpus
	mkdir -p build/corpus
	$(FUZZER) -max_total_time=$(FUZZ_SECONDS) build/corpus

fuzz-files: file-fuzzer ## The same for the loader of cache files, in build/file-corpus
	mkdir -p build/file-corpus
	$(FILE_FUZZER) -max_total_time=$(FUZZ_SECONDS) build/file-corpus $(FILE_SEEDS)

# TSan cannot see into the OpenMP runtime, so the tests that start its threads are left out.
test-threads: clang-test-tools ## The concurrency tests under TSan
	$(CONFIGURE_TESTS) -B build/threads -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_BUILD_TYPE=None \
		-DCMAKE_CXX_FLAGS='-O1 -gline-tables-only -fsanitize=thread' \
		-DSPLITFUSE_TEST_FILES=runtime_test.cpp -DSPLITFUSE_SKIP_TARGETS='avx|amx|neon'
	cmake --build build/threads --target splitfuse_tests splitfuse_thread_rank_tests
	SPLITFUSE_TEST_SCALE=0.5 $(FIXED_ADDRESSES) build/threads/$(RUN_TESTS) --gtest_filter='Concurrency.*'
	SPLITFUSE_TEST_SCALE=0.2 $(FIXED_ADDRESSES) build/threads/$(RUN_RANK_TESTS) \
		--gtest_filter='-*.WithSeveralThreadsEach'

# $(call on_arm,QEMU'S CPU,THE TARGET THAT IT SHOULD GET)
on_arm = SPLITFUSE_TEST_SCALE=$(ARM_SCALE) SPLITFUSE_TEST_ISA=$(2) SPLITFUSE_TEST_EXPECTED_ISA=$(2) \
	qemu-aarch64 -cpu $(1) -L /usr/aarch64-linux-gnu build/aarch64/$(RUN_TESTS) $(LIGHT_TESTS)
comma := ,

test-aarch64: cpp-test-tools ## The C++ tests on Arm with and without BF16, under QEMU
	@$(APT_INSTALL) g++-aarch64-linux-gnu qemu-user googletest
	$(CONFIGURE_TESTS) -B build/aarch64 -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
		-DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O2 -Wno-psabi' \
		-DSPLITFUSE_GOOGLETEST_SOURCE=/usr/src/googletest
	cmake --build build/aarch64 --target splitfuse_tests
	$(call on_arm,neoverse-n1,neon) & older=$$!; \
	$(call on_arm,max$(comma)sve=off$(comma)pauth=off,neon_bf16); \
	newer=$$?; wait $$older && exit $$newer

# The ordinary build, on a CPU that has nothing beyond SSE3.
test-without-avx2: cpp-test-tools ## The C++ tests on the oldest x86-64, under QEMU
	@$(APT_INSTALL) qemu-user
	$(CONFIGURE_TESTS) -B $(BUILD)
	cmake --build $(BUILD) --target splitfuse_tests
	SPLITFUSE_TEST_SCALE=0.05 qemu-x86_64 -cpu qemu64 $(BUILD)/$(RUN_TESTS) $(LIGHT_TESTS)

# QEMU's Hygon, and the same features under Zhaoxin's name.
test-other-vendors: test-without-avx2 ## The choice of AVX2 on x86-64 CPUs of other makers, under QEMU
	for cpu in Dhyana Dhyana,vendor=CentaurHauls; do \
		SPLITFUSE_TEST_EXPECTED_ISA=avx2 qemu-x86_64 -cpu $$cpu,check=off $(BUILD)/$(RUN_TESTS) \
			--gtest_filter='Machine.Has*:FiniteBias.*' || exit; \
	done
