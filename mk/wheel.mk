# The wheels that are published. They need no compiler, and no library but the C and C++ ones.

.PHONY: wheel test-wheel

# The wheel for 3.12 uses the stable ABI, and so serves every later Python too.
WHEEL_PYTHONS ?= 3.10 3.11 3.12
export WHEEL_TEST_PYTHONS ?= $(WHEEL_PYTHONS) 3.13
UNTAGGED_WHEELS := build/untagged-wheels

# The wheels share a build folder, so only the bindings are compiled again for each. With the
# compiler's name and the folder's depth of `make build`, ccache has the other objects.
# uv downloads a Python that is missing. It finds one of pyenv's only if PYENV_VERSION names it.
wheel: | toolchain $(UV) ## Wheels in dist/, tagged with the oldest manylinux that this machine allows
	rm -rf $(UNTAGGED_WHEELS) dist/*.whl
	for python in $(WHEEL_PYTHONS); do \
		CXX=$${CXX:-c++} PYENV_VERSION=$$python $(UV) build --wheel --python $$python \
			--out-dir $(UNTAGGED_WHEELS) -C build-dir=build/manylinux -C wheel.py-api=cp312 \
			-C cmake.define.SPLITFUSE_BUNDLE_OPENMP=ON || exit; \
	done
	$(UV) tool run --quiet --python $(PYTHON) --with patchelf 'auditwheel>=6.4' \
		repair --plat auto --wheel-dir dist $(UNTAGGED_WHEELS)/*.whl

test-wheel: wheel $(VENV_READY) ## Audit the wheels, and run the README from them on each Python
	$(IN_VENV) UV=$(UV) pytest -q tests/package/test_wheels.py

test-package: wheel
