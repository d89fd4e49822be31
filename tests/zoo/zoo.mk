# Real envs from their packages, killed beside undisturbed twins. The pins need Python 3.11.

.PHONY: test-zoo test-zoo-light test-zoo-heavy zoo-light-venv zoo-heavy-venv

# Nothing in them points at a checkout, so several checkouts can share them.
ZOO_VENVS ?= build/zoo

zoo-checksum = cat tests/zoo/common.txt tests/zoo/$*.txt | cksum

# A checksum says whether one is current, since each checkout's files have their own times.
# OpenCV, which Push-T and robosuite import, needs libGL and GLib.
zoo-light-venv zoo-heavy-venv: zoo-%-venv:
	@scripts/system-packages --for $(PYTHON) python3-venv libgl1 libglib2.0-0 \
		$(if $(filter heavy,$*),gcc python3-dev libosmesa6)
	@$(zoo-checksum) | cmp -s - $(ZOO_VENVS)/$*/installed || { \
		echo "Installing tests/zoo/$*.txt in $(ZOO_VENVS)/$*" && \
		$(PYTHON) -m venv --clear $(ZOO_VENVS)/$* && \
		$(ZOO_VENVS)/$*/bin/python $(PIP_INSTALL) --requirement tests/zoo/$*.txt && \
		$(zoo-checksum) >$(ZOO_VENVS)/$*/installed; }

# No env needs a network. Where this user may make a namespace, none has one.
ZOO_UNSHARE = unshare --net $(if $(filter 0,$(shell id -u)),,--map-root-user)
ZOO_OFFLINE = $(shell $(ZOO_UNSHARE) true 2>/dev/null && echo $(ZOO_UNSHARE))

test-zoo-light: ## kill the workers of Box2D, a text game and Push-T, and compare with twins
test-zoo-light test-zoo-heavy: test-zoo-%: zoo-%-venv
	@$(MAKE) --no-print-directory -s -j$(JOBS) package
	$(ZOO_OFFLINE) $(ZOO_VENVS)/$*/bin/python -m pytest tests/zoo -m $* $(ZOO_TABLES) $(PYTEST)

test-zoo: ## the same, and dm_control, PyBullet, robosuite, ViZDoom, JAX and more (3 GB)
	@mkdir -p build && rm -f build/zoo-tables.json
	@$(MAKE) --no-print-directory -k -j1 test-zoo-light test-zoo-heavy \
		ZOO_TABLES=--tables=build/zoo-tables.json
