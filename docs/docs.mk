# The manual. Its tools have their own virtual environment, so that installing them cannot disturb
# tests that are running.

.PHONY: docs

$(VENV)/others/docs/installed: pyproject.toml | venv
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable '.[docs]'
	@touch $@

docs: venv $(VENV)/others/docs/installed ## build the manual, in build/site
	$(VENV)/others/docs/bin/mkdocs build --strict
