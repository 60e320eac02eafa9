# make demo            train a small transformer on the kernels
# make chat            chat with SmolLM2-135M on the KV cache (downloads 270 MB)
# make serve           SmolLM2-135M answers a file of prompts, with continuous batching
# make finetune        fine-tune SmolLM2-135M on packed text, with QK-Clip
# make block           a transformer block on attention, norms and matmul, beside stock JAX
# make test            the test suite, with the GPU tests where there is a GPU
# make test-slow       the tests that start processes or run whole programs, such as the docs' examples
# make test-large      the tests at full size (needs a GPU)
# make memcheck        the GPU kernels under compute-sanitizer (needs a GPU and the CUDA toolkit)
# make racecheck       the same for races in shared memory
# make synccheck       the same for the misuse of barriers
# make initcheck       the same for reads of global memory that nothing has written
# make test-sanitized  the C++ under AddressSanitizer and UBSan (needs g++ and libamdhip64-dev)
# make test-targets    compile for every GPU (needs the compilers that .ci/run installs for it)
# make test-emulated   the GPU kernels and host code, on the CPU (needs g++ and libamdhip64-dev)
# make test-packaging  install from a wheel, an sdist and a git URL (needs a package index)
# make wheel           manylinux wheels in dist/, for Python 3.11 and later (needs micromamba)
# make test-wheel      install the wheels in dist/ on each Python, and run their check
# make docs            write docs/reference/api.md from the docstrings, and the site to build/site
# make lint            ruff, mypy and clang-format; `make format` fixes what it can
# make lint-workflows  actionlint on .github/workflows (needs micromamba)
#
# Each installs what it needs into $(VENV) first, and builds again when a native source changes.
# ARGS="..." goes to the example or to pytest, and PIP_ARGS="..." to the package's `pip install`.
# The versions are those that CI tests; CONSTRAINTS= lets pip choose.
#
# `make test PYTHON=python3` uses that interpreter and no network instead. It must already hold JAX,
# scikit-build-core, nanobind and the target's tools; jax_gqa is installed into it, editable.

VENV ?= .venv
BASE_PYTHON ?= python3
CONSTRAINTS ?= .ci/constraints.txt

# The extra that suits the NVIDIA driver, if there is one.
CUDA_EXTRA ?= $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| awk -F. 'NR == 1 && $$1 + 0 >= 525 { print ($$1 + 0 >= 580 ? "cuda13" : "cuda12") }')

export PYTHONUNBUFFERED = 1
# Most installed modules are never imported, so each is compiled at its first import, and kept.
PIP_INSTALL = "$(PYTHON)" -m pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE
# Test processes share the GPU.
export XLA_PYTHON_CLIENT_PREALLOCATE ?= false

.DEFAULT_GOAL := help
.PHONY: help install example-tools test-tools toolchain-tools lint-tools docs-tools wheel-tools
.PHONY: demo chat serve finetune block test test-slow test-large test-sanitized test-targets
.PHONY: test-emulated test-packaging memcheck racecheck synccheck initcheck docs lint format
.PHONY: wheel test-wheel lint-workflows

ifeq ($(origin PYTHON),command line)

PIP_INSTALL += --no-index --no-deps --no-build-isolation

install:
	$(PIP_INSTALL) -e . $(PIP_ARGS)

example-tools test-tools toolchain-tools lint-tools docs-tools wheel-tools:

else

PYTHON := $(VENV)/bin/python
INSTALLED := $(VENV)/installed-$(or $(CUDA_EXTRA),cpu)
PIP_INSTALL += $(addprefix -c ,$(CONSTRAINTS))

install: $(INSTALLED)
example-tools: $(VENV)/extra-examples
test-tools: $(VENV)/extra-test
toolchain-tools: $(VENV)/extra-toolchains
lint-tools: $(VENV)/extra-lint
docs-tools: $(VENV)/extra-docs
wheel-tools: $(VENV)/extra-wheel

$(VENV)/bin/pip:
	"$(BASE_PYTHON)" -m venv $(VENV)

# The folders are listed too, so that removing a file counts as a change.
$(INSTALLED): pyproject.toml $(CONSTRAINTS) CMakeLists.txt $(shell find xla_ffi) | $(VENV)/bin/pip
	@echo "Installing JAX and building jax_gqa, which takes a minute or two"
	$(PIP_INSTALL) -e ".$(if $(CUDA_EXTRA),[$(CUDA_EXTRA)])" $(PIP_ARGS)
	@touch $@

# The tools for the docs and the wheels need neither JAX nor the extension.
$(addprefix $(VENV)/extra-,examples test toolchains lint): | $(INSTALLED)

# Asking pip for ".[test]" would build the extension again. A CUDA 12 driver cannot run what the
# tests' NVRTC 13 compiles, so there the tests use the NVRTC that the cuda12 extra brought.
$(VENV)/extra-%: pyproject.toml | $(VENV)/bin/pip
	@"$(PYTHON)" -c 'import sys, tomllib; project = tomllib.load(sys.stdin.buffer)["project"]; \
		print(*project["optional-dependencies"]["$*"], sep="\n")' < $< \
		$(if $(filter cuda12,$(CUDA_EXTRA)),| grep -v nvrtc) > $@.txt
	$(PIP_INSTALL) -r $@.txt
	@touch $@

endif

PYTEST = "$(PYTHON)" -m pytest
CLANG_FORMAT = "$(PYTHON)" -c 'import clang_format; clang_format.clang_format()'
NATIVE_SOURCES = $(shell find xla_ffi tests benchmarks -name '*.cc' -o -name '*.h' \
	-o -name '*.cu' -o -name '*.cuh')

help:
	@sed -n '/^#/!q; s/^# \{0,1\}//p' Makefile

demo: install
	"$(PYTHON)" -m examples.demo $(ARGS)

chat: install example-tools
	@"$(PYTHON)" -m examples.chat $(ARGS)

serve: install example-tools
	@"$(PYTHON)" -m examples.serve $(ARGS)

finetune: install example-tools
	@"$(PYTHON)" -m examples.finetune $(ARGS)

block: install
	"$(PYTHON)" -m examples.block $(ARGS)

test: install test-tools
	$(PYTEST) -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-slow: install test-tools
	$(PYTEST) -n auto --maxprocesses 8 --dist worksteal -m slow $(ARGS)

test-large: install test-tools
	JAX_GQA_REQUIRE_GPU=1 $(PYTEST) -m large $(ARGS)

# XLA's pooling allocator would hide an overrun from the sanitizer. Failed API calls are no error,
# because XLA probes the driver with some. Following child processes, which run no kernel, makes the
# sanitizer itself crash now and then.
SANITIZER = JAX_GQA_REQUIRE_GPU=1 XLA_PYTHON_CLIENT_ALLOCATOR=platform \
	compute-sanitizer --error-exitcode 1 --target-processes application-only

memcheck: TOOL_OPTIONS = --report-api-errors no
# initcheck has to see every kernel's writes, XLA's too.
racecheck synccheck: TOOL_OPTIONS = --kernel-name kns=jax_gqa
# docs/internals/testing.md gives these tools' limits.
racecheck initcheck: export JAX_GQA_UNDER_SANITIZER = 1
initcheck: export XLA_FLAGS = --xla_gpu_enable_command_buffer=
racecheck synccheck initcheck: LEFT_OUT = --ignore tests/matmul/test_matmul.py

memcheck racecheck synccheck initcheck: install test-tools
	for kernels in "" portable; do JAX_GQA_KERNELS=$$kernels $(SANITIZER) --tool $@ \
		$(TOOL_OPTIONS) $(PYTEST) -m memcheck $(LEFT_OUT) $(ARGS) || exit; done

SANITIZED := build/sanitized
# Unoptimised, because the optimiser takes minutes over instrumented kernels.
SANITIZED_FLAGS := -O0 -g1 -fsanitize=address,undefined,float-cast-overflow \
	-fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
SANITIZED_TESTS := tests/sanitized \
	$(addprefix tests/kernels/test_cpu.py::test_,instruction_set_matches_the_reference \
		handlers_refuse_buffers_that_disagree) \
	$(addprefix tests/kernels/test_cpu_serving.py::test_the_,append_clamps_hostile_token_starts \
		reader_writes_the_rows_of_real_queries_and_no_others) \
	$(addprefix tests/mods/test_cpu.py::test_,damaged_calls_are_refused indices_stay_inside_a_table \
		every_operation_takes_any_words ragged_tiles_read_only_their_own_entries)

$(SANITIZED)/installed: Makefile CMakeLists.txt $(shell find xla_ffi) | install
	$(PIP_INSTALL) --no-deps --upgrade --target $(SANITIZED) . -C build-dir=$(SANITIZED)/cmake \
		-C cmake.build-type=Debug -C cmake.define.CMAKE_CXX_FLAGS_DEBUG="$(SANITIZED_FLAGS)"
	@touch $@

# Python is not linked with the sanitizer, which must load first and needs the C++ library to follow
# exceptions. Python frees little at exit. XLA would put all intermediate arrays in one allocation.
# A report ends the process, so pytest must not hold it back.
test-sanitized: $(SANITIZED)/installed test-tools
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:malloc_context_size=2 UBSAN_OPTIONS=print_stacktrace=1 \
	XLA_FLAGS="--xla_backend_optimization_level=0 --xla_multiheap_size_constraint_per_heap=1" \
	TF_CPP_MIN_LOG_LEVEL=2 JAX_PLATFORMS=cpu PYTHONPATH="$(CURDIR)/tests/sanitized:$(CURDIR)" \
	JAX_GQA_SANITIZED_FOLDER="$(abspath $(SANITIZED))/jax_gqa" \
	$(PYTEST) --capture=sys -m "sanitized or emulated or not gpu" $(SANITIZED_TESTS) $(ARGS)

test-targets: install test-tools toolchain-tools
	$(PYTEST) -n auto --maxprocesses 8 --dist worksteal -m toolchains $(ARGS)

test-emulated: install test-tools
	$(PYTEST) -n auto --maxprocesses 8 --dist worksteal -m emulated $(ARGS)

test-packaging: install test-tools
	$(PYTEST) -m packaging tests/project/test_packaging.py $(ARGS)

CONDA_CREATE = micromamba create -qy --override-channels -c conda-forge -p
# 3.12's wheel has the stable ABI, so it serves every later Python that has a GIL.
WHEEL_PYTHONS ?= 3.11 3.12 3.14t
WHEEL_TEST_PYTHONS ?= $(WHEEL_PYTHONS) 3.13 3.14
WHEELS := build/wheel

# The system's compiler would tie a wheel to the system's glibc. GCC 12 is what the tests run on.
$(WHEELS)/compiler/bin/ccache:
	$(CONDA_CREATE) $(WHEELS)/compiler ccache gxx_impl_linux-64=12.4 sysroot_linux-64=2.28

.PRECIOUS: $(WHEELS)/python%/bin/pip
$(WHEELS)/python%/bin/pip:
	$(CONDA_CREATE) $(WHEELS)/python$* "pip>=25.3" \
		$(if $(filter %t,$*),python-freethreading=$(*:t=),python=$* python-gil)

# manylinux allows only GCC 7's libstdc++, so ours is linked in, and hidden from jaxlib's. The
# built-in specs leave out conda's run path. With ccache, the Pythons share the CPU kernels.
WHEEL_COMPILER = CXX="$(CURDIR)/$(WHEELS)/compiler/bin/x86_64-conda-linux-gnu-g++" CXXFLAGS= \
	LDFLAGS="-pthread -static-libstdc++ -Wl,--exclude-libs,ALL -specs=builtin.specs" \
	CMAKE_CXX_COMPILER_LAUNCHER="$(CURDIR)/$(WHEELS)/compiler/bin/ccache" \
	CCACHE_DIR="$(CURDIR)/$(WHEELS)/ccache" CCACHE_BASEDIR="$(CURDIR)"

wheel: $(addprefix wheel-,$(WHEEL_PYTHONS))

# The tag is jaxlib's own. auditwheel fails if the extension needs more.
wheel-%: $(WHEELS)/compiler/bin/ccache $(WHEELS)/python%/bin/pip wheel-tools
	rm -rf $(WHEELS)/cmake$* $(WHEELS)/raw$*
	$(WHEEL_COMPILER) $(WHEELS)/python$*/bin/pip wheel -q --no-deps -w $(WHEELS)/raw$* . \
		-C build-dir=$(WHEELS)/cmake$* $(if $(filter 3.12,$*),-C wheel.py-api=cp312) \
		$(addprefix --build-constraint ,$(CONSTRAINTS))
	$(if $(filter 3.12,$*),"$(PYTHON)" -m abi3audit --strict --summary $(WHEELS)/raw$*/*.whl)
	PATH="$(abspath $(dir $(PYTHON))):$$PATH" "$(PYTHON)" -m auditwheel repair \
		--plat manylinux_2_27_x86_64 --only-plat -w dist $(WHEELS)/raw$*/*.whl

test-wheel: $(addprefix test-wheel-,$(WHEEL_TEST_PYTHONS))

# The first pip picks this Python's wheel, with no index to offer another. -I hides the checkout.
test-wheel-%: $(WHEELS)/python%/bin/pip
	$(WHEELS)/python$*/bin/python -m venv --clear --without-pip $(WHEELS)/test$*
	$< --python $(WHEELS)/test$* install -q --only-binary :all: --no-index --no-deps -f dist jax-gqa
	$< --python $(WHEELS)/test$* install -q --only-binary :all: --no-compile jax-gqa
	diff -r xla_ffi/kernels $(WHEELS)/test$*/lib/python$*/site-packages/jax_gqa/kernels
	$(WHEELS)/test$*/bin/python -I -m jax_gqa check

# A code host opens README.md first, and a web server index.html.
docs: docs-tools
	"$(PYTHON)" docs/make_reference.py
	rm -rf build/site
	"$(PYTHON)" -m sphinx -q --fail-on-warning --conf-dir docs --doctree-dir build/doctrees \
		--fresh-env . build/site
	cp build/site/README.html build/site/index.html

lint: lint-tools
	"$(PYTHON)" -m ruff check .
	"$(PYTHON)" -m ruff format --check .
	"$(PYTHON)" -m mypy
	@echo clang-format --dry-run && $(CLANG_FORMAT) --dry-run -Werror $(NATIVE_SOURCES)

build/actionlint/bin/actionlint:
	$(CONDA_CREATE) build/actionlint actionlint=1.7.12

lint-workflows: build/actionlint/bin/actionlint
	$< .github/workflows/*.yml

format: lint-tools
	"$(PYTHON)" -m ruff format .
	@echo clang-format -i && $(CLANG_FORMAT) -i $(NATIVE_SOURCES)
	"$(PYTHON)" -m ruff check --fix .
