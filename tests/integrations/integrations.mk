# Tests against heavy packages, each in a virtual environment. NAME.txt lists what test_NAME.py needs.

INTEGRATIONS := dlpack examples ray sb3
INTEGRATION_TARGETS := $(addprefix test-integration-,$(INTEGRATIONS))
.PHONY: test-integrations $(INTEGRATION_TARGETS)

test-integrations: ## test with torch, Stable-Baselines3 and other heavy packages; ONLY=NAME picks
	$(if $(filter-out $(INTEGRATIONS),$(ONLY)),$(error ONLY takes any of: $(INTEGRATIONS)))
	@$(MAKE) --no-print-directory -k $(addprefix test-integration-,$(or $(ONLY),$(INTEGRATIONS)))

$(INTEGRATIONS:%=$(OTHERS)/with-%/installed): $(OTHERS)/with-%/installed: \
		tests/integrations/%.txt pyproject.toml
	@scripts/system-packages --for $(PYTHON) python3-dev python3-venv iproute2
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP_INSTALL) --editable . --requirement $< \
		hypothesis psutil pytest pytest-timeout
	@touch $@

$(INTEGRATION_TARGETS): test-integration-%: $(OTHERS)/with-%/installed
	@$(MAKE) --no-print-directory -s -j$(JOBS) package
	$(<D)/bin/python -m pytest $(PYTEST) tests/$(if $(filter sb3,$*),python,integrations)/test_$*.py
