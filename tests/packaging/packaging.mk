# The distributions, and the tests of the wheel under other versions.

.PHONY: dist test-dist test-oldest test-newest

OLDEST_PYTHON := 3.9
NEWEST_PYTHON := 3.15
OTHERS := $(VENV)/others
TOOLS := $(OTHERS)/tools/bin/python
PIP_INSTALL := -m pip install --quiet --no-compile

# conda-forge's glibc and our oldest Python. The wheel is built against them, and is run on them.
GLIBC := 2.28
MACHINE := $(shell uname -m)
OLD := $(abspath $(OTHERS))/glibc-$(GLIBC)
# Without -B and -L, Debian's gcc takes this machine's libc all the same.
OLD_CC := $(CC) --sysroot=$(OLD)/sysroot -B$(OLD)/sysroot/usr/lib64 -L$(OLD)/sysroot/usr/lib64

$(OLD)/installed:
	@command -v micromamba >/dev/null || { echo "vecenv needs micromamba on the PATH, to get" \
		"glibc $(GLIBC). 'pip wheel .' makes a wheel for systems like this one." >&2; exit 1; }
	@scripts/system-packages gcc
	rm -rf $(OLD)
	micromamba create --quiet --yes --prefix $(OLD) --override-channels --channel conda-forge \
		sysroot_linux-$(MACHINE:x86_64=64)=$(GLIBC) python=$(OLDEST_PYTHON) libstdcxx
	ln -s $(MACHINE)-conda-linux-gnu/sysroot $(OLD)/sysroot
	@touch $@

$(OLD)/old_proc.so: tests/packaging/old_proc.c $(OLD)/installed
	$(OLD_CC) $(LANGUAGE) $(WARNINGS) -shared -fPIC $< -o $@

$(OTHERS)/tools/installed: tests/packaging/tools.txt $(OLD)/installed
	$(OLD)/bin/python -m venv --clear $(@D)
	$(TOOLS) $(PIP_INSTALL) --requirement $<
	@touch $@

# The wheel is built from the sdist, which shows that nothing is missing from that. auditwheel
# refuses it if it needs anything that its tag does not promise.
dist: $(OTHERS)/tools/installed ## build the sdist and the manylinux wheel, in dist/
	rm -rf build/dist dist/vecenv-*
	CC='$(OLD_CC)' $(TOOLS) -m build --outdir build/dist
	install -D -m 644 -t dist build/dist/*.tar.gz
	PATH=$(abspath $(dir $(TOOLS))):$$PATH $(TOOLS) -m auditwheel repair --only-plat \
		--plat manylinux_$(subst .,_,$(GLIBC))_$(MACHINE) --wheel-dir dist build/dist/*.whl

test-dist: dist $(OLD)/old_proc.so ## install from the wheel, the sdist and git, and use each
	@scripts/system-packages git
	OLD_CC='$(OLD_CC)' $(TOOLS) -m pytest tests/packaging $(PYTEST)

# The same wheel, under the oldest and the newest of all that it works with.

STACK_TESTS ?= tests/python/learner/test_same_results.py tests/python/test_legacy.py \
	tests/python/worker/acceleration tests/python/learner/state/test_simulators.py

$(OTHERS)/oldest/installed: tests/packaging/oldest.txt tests/packaging/oldest-tools.txt \
		$(OLD)/installed
	$(OLD)/bin/python -m venv --clear $(@D)
	$(@D)/bin/python $(PIP_INSTALL) --requirement tests/packaging/oldest-tools.txt
	$(@D)/bin/python $(PIP_INSTALL) --no-build-isolation --requirement $<
	@touch $@

$(OTHERS)/newest/installed: tests/packaging/newest.txt tests/packaging/packaging.mk
	python=$$(scripts/find-python $(NEWEST_PYTHON) $(abspath $(OTHERS))/python-$(NEWEST_PYTHON)) && \
		"$$python" -m venv --clear $(@D)
	$(@D)/bin/python $(PIP_INSTALL) --requirement $<
	@touch $@

# The oldest has another MuJoCo, so only it runs the long comparisons of every bit too.
test-newest: STACK_MARKS := not long
test-oldest: LAUNCHER := PATH= $(TOOLS) tests/packaging/old_system.py $(OLD)

test-oldest: $(OLD)/old_proc.so ## test the wheel with the oldest system and packages that we claim
test-newest: ## test the wheel with the newest of each
test-oldest test-newest: test-%: dist $(OTHERS)/%/installed
	$(OTHERS)/$*/bin/python -m pip uninstall --quiet --quiet --yes vecenv
	$(OTHERS)/$*/bin/python $(PIP_INSTALL) dist/vecenv-*.whl --requirement tests/packaging/$*.txt
	$(LAUNCHER) $(OTHERS)/$*/bin/python tests/packaging/import_all.py
	$(LAUNCHER) $(OTHERS)/$*/bin/python tests/packaging/remote_use.py \
		$(abspath $(OTHERS))/$*/bin/vecenv-server
	$(LAUNCHER) $(OTHERS)/$*/bin/python -m pytest -m '$(STACK_MARKS)' $(STACK_TESTS) $(PYTEST)
