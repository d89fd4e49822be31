# Tests against heavy packages, each in a virtual environment. NAME.txt lists what test_NAME.py needs.

INTEGRATIONS := dlpack examples lerobot mo_gymnasium ray sb3 tianshou torchrl
INTEGRATION_TARGETS := $(addprefix test-integration-,$(INTEGRATIONS))
.PHONY: test-integrations $(INTEGRATION_TARGETS)

INTEGRATION_PYTHON = $(PYTHON)
# LeRobot needs a newer one than the rest.
$(OTHERS)/with-lerobot/installed: INTEGRATION_PYTHON = \
	"$$(scripts/find-python 3.12 $(abspath $(OTHERS))/python-3.12)"

test-integrations: ## test with torch, Stable-Baselines3 and other heavy packages; ONLY=NAME picks
	$(if $(filter-out $(INTEGRATIONS),$(ONLY)),$(error ONLY takes any of: $(INTEGRATIONS)))
	@$(MAKE) --no-print-directory -k $(addprefix test-integration-,$(or $(ONLY),$(INTEGRATIONS)))

$(INTEGRATIONS:%=$(OTHERS)/with-%/installed): $(OTHERS)/with-%/installed: \
		tests/integrations/%.txt pyproject.toml
	@scripts/system-packages --for $(PYTHON) python3-dev python3-venv iproute2
	$(INTEGRATION_PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP_INSTALL) --editable . --requirement $< \
		hypothesis psutil pytest pytest-timeout
	@touch $@

$(INTEGRATION_TARGETS): test-integration-%: $(OTHERS)/with-%/installed
	@$(MAKE) --no-print-directory -s -j$(JOBS) package
	$(<D)/bin/python -m pytest $(PYTEST) tests/$(if $(filter sb3 tianshou,$*),python,integrations)/test_$*.py
