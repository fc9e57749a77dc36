# Each target sets up what it needs in .venv and build/.

PYTHON ?= python3
JOBS ?= $(shell nproc)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
export CTEST_PARALLEL_LEVEL := $(JOBS)

PIP := $(BIN)/python -m pip install --quiet
EDITABLE := $(PIP) --no-build-isolation --editable
SOURCES := git ls-files --cached --others --exclude-standard
DEVELOP := -Cbuild-dir=build/develop -Ccmake.define.SOFTFUSE_TESTS=ON \
  -Ccmake.define.SOFTFUSE_WERROR=$(if $(CI),ON,OFF) -Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON \
  '-Ccmake.define.CMAKE_CUDA_FLAGS=$(CUDAFLAGS)'

.PHONY: demo develop test test-architectures test-oldest test-source-installs dist manylinux \
  lint format sanitize sanitize-baseline sanitize-gpu arm clean

# Without a GPU, the CUDA backend is skipped. With one, the demo needs PyTorch or CuPy for its arrays.
demo: .venv/build.stamp
	if nvidia-smi --list-gpus >/dev/null 2>&1; then $(MAKE) develop; \
	else $(EDITABLE) . -Cbuild-dir=build/cpu -Ccmake.define.SOFTFUSE_CUDA=OFF; fi
	$(BIN)/softfuse demo

# One build serves the Python package, the C++ package and the C++ tests.
develop: .venv/build.stamp
	$(EDITABLE) '.[bench,jax,transformers]' $(DEVELOP)

# A file stays with one worker, so huge arrays and GPT-2 are held once. Idle threads must not spin,
# and malloc takes huge pages and keeps them: page faults cost as much as the references' arithmetic.
test: export OMP_WAIT_POLICY := passive
test: export GLIBC_TUNABLES := glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=0x10000000:glibc.malloc.trim_threshold=0x40000000
test: develop .venv/test.stamp
	if nvidia-smi --list-gpus >/dev/null 2>&1 && ! $(BIN)/python -c 'import cupy' 2>/dev/null; then \
	  $(PIP) cupy-cuda$$($(BIN)/python -c 'import torch; print(torch.version.cuda.split(".")[0])')x; fi
	$(BIN)/ctest --test-dir build/develop --output-on-failure
	$(BIN)/pytest -n 2 --dist loadfile

# Every architecture of the installed Transformers, or the classes in NAMES, patched against eager.
test-architectures: develop
	PYTHONPATH=tests/python HF_HUB_OFFLINE=1 $(BIN)/python -m architectures $(NAMES)

# For this machine's system libraries. CI only tries the packaging, with the build it has.
DIST := $(if $(CI),$(DEVELOP),-Cbuild-dir=build/dist '-Ccmake.define.CMAKE_CUDA_ARCHITECTURES=80;90a-real')
dist: $(if $(CI),develop,.venv/build.stamp)
	rm -rf dist
	$(BIN)/python -m build --no-isolation --sdist --wheel $(DIST)
	test -z "$$(find dist -name '*.whl' -size +40M)"
	.ci/try-package dist/*.whl

# The wheel to hand out.
manylinux:
	.ci/build-manylinux

# That wheel, with the lowest declared version of each dependency.
test-oldest:
	.ci/test-oldest dist/*manylinux*.whl

# Each of these compiles everything again.
test-source-installs: dist
	.ci/try-package dist/*.tar.gz
	.ci/try-package git+file://$(CURDIR)

lint: develop .venv/lint.stamp
	$(SOURCES) '*.h' '*.cc' '*.cuh' '*.cu' | xargs clang-format --dry-run --Werror
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python .ci/tidy.py build/develop

format: .venv/lint.stamp
	$(SOURCES) '*.h' '*.cc' '*.cuh' '*.cu' | xargs clang-format -i
	$(BIN)/ruff format

build/%/build.ninja: CMakePresets.json .venv/build.stamp
	$(BIN)/cmake --preset $*

sanitize sanitize-baseline arm: %: build/%/build.ninja
	$(BIN)/cmake --build --preset $@ --target softfuse_tests
	$(BIN)/ctest --preset $@

sanitize-gpu: develop
	for tool in memcheck racecheck; do \
	  compute-sanitizer --tool $$tool --error-exitcode 1 build/develop/tests/cpp/softfuse_tests \
	    --gtest_filter='*hopper*:*portable*' || exit; done

clean:
	rm -rf .venv build

.venv/pip.stamp:
	$(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	touch $@

# A dependency group of pyproject.toml.
.venv/%.stamp: pyproject.toml .venv/pip.stamp
	$(PIP) --group $*
	touch $@
