# The distributions, and the tests of the wheel under other versions.

.PHONY: dist test-dist test-oldest test-newest

OLDEST_PYTHON := 3.9
NEWEST_PYTHON := 3.15
OTHERS := $(VENV)/others
TOOLS := $(OTHERS)/tools/bin/python
PIP_INSTALL := -m pip install --quiet --no-compile

$(OTHERS)/tools/installed: tests/packaging/tools.txt
	@scripts/system-packages --for $(PYTHON) gcc python3-dev python3-venv
	$(PYTHON) -m venv --clear $(@D)
	$(TOOLS) $(PIP_INSTALL) --requirement $<
	@touch $@

# The wheel is built from the sdist, which shows that nothing is missing from that.
dist: zeromq $(OTHERS)/tools/installed ## build the sdist and the manylinux wheel, in dist/
	rm -rf build/dist dist/vecenv-*
	MAKEFLAGS= $(TOOLS) -m build --outdir build/dist
	install -D -m 644 -t dist build/dist/*.tar.gz
	$(TOOLS) scripts/repair_wheel.py build/dist/*.whl dist

test-dist: dist ## install from the wheel, the sdist and git, and run the README's first example
	@scripts/system-packages git
	$(TOOLS) -m pytest tests/packaging $(PYTEST)

# The same wheel, under the oldest and the newest of all that it works with.

STACK_TESTS ?= tests/python/learner/test_same_results.py tests/python/test_legacy.py \
	tests/python/worker/acceleration tests/python/learner/state/test_simulators.py

make-stack-venv = python=$$(scripts/find-python $(1) $(abspath $(OTHERS))/python-$(1)) && \
	"$$python" -m venv --clear $(@D)

$(OTHERS)/oldest/installed: tests/packaging/oldest.txt tests/packaging/oldest-tools.txt
	$(call make-stack-venv,$(OLDEST_PYTHON))
	$(@D)/bin/python $(PIP_INSTALL) --requirement tests/packaging/oldest-tools.txt
	$(@D)/bin/python $(PIP_INSTALL) --no-build-isolation --requirement $<
	@touch $@

$(OTHERS)/newest/installed: tests/packaging/newest.txt tests/packaging/packaging.mk
	$(call make-stack-venv,$(NEWEST_PYTHON))
	$(@D)/bin/python $(PIP_INSTALL) --requirement $<
	@touch $@

# The oldest has another MuJoCo, so only it runs the long comparisons of every bit too.
test-newest: STACK_MARKS := not long

test-oldest: ## test the wheel with Python 3.9, Gymnasium 1.0, NumPy 1.23 and gym 0.21
test-newest: ## test the wheel with the newest of each
test-oldest test-newest: test-%: dist $(OTHERS)/%/installed
	$(OTHERS)/$*/bin/python -m pip uninstall --quiet --quiet --yes vecenv
	$(OTHERS)/$*/bin/python $(PIP_INSTALL) dist/vecenv-*.whl --requirement tests/packaging/$*.txt
	$(OTHERS)/$*/bin/python tests/packaging/remote_use.py $(abspath $(OTHERS))/$*/bin/vecenv-server
	$(OTHERS)/$*/bin/python -m pytest -m '$(STACK_MARKS)' $(STACK_TESTS) $(PYTEST)
