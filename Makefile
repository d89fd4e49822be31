# Builds what products.mk describes. `make help` lists targets.

VERSION := $(shell sed -n 's/^\#define VECENV_VERSION "\(.*\)"/\1/p' include/vecenv/vecenv.h)

PREFIX ?= /usr/local
BUILD ?= build/release
PYTHON ?= python3
VENV ?= .venv
PACKAGE_LIB := python/vecenv/_lib

include products.mk
CFLAGS ?= $(CFLAGS_DEFAULT)

# Messages are cut to fit on purpose.
WARNINGS := -Wall -Wextra -Wshadow -Wconversion -Wstrict-prototypes -Wvla $(WERROR) \
	$(if $(findstring clang,$(shell $(CC) --version)),,-Wno-format-truncation)
COMPILE = $(CC) $(LANGUAGE) $(WARNINGS) $(CODE) $(THREADS) -MMD -MP $(SANITIZE) $(CPPFLAGS) \
	$(CFLAGS)
LINK = $(CC) $(THREADS) $(SANITIZE) $(CFLAGS) $(LDFLAGS)
PYTHON_INCLUDE = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')
# NumPy 2's headers give a build that runs under NumPy 1 as well.
NUMPY_INCLUDE ?= $(or $(shell $(firstword $(wildcard $(VENV)/bin/python) $(PYTHON)) \
	-c 'import numpy; print(numpy.get_include())'), \
	$(error The Python package needs NumPy's headers: run `make venv`, or `make c` for no Python))

# The C sources under these folders. One that is missing or empty is an error.
sources = $(foreach folder,$(1),$(or $(sort $(shell find $(folder) -name '*.c')), \
	$(error $(folder) has no C sources)))
sources_of = $(call sources,$($(1).folders))
objects = $(patsubst %.c,$(BUILD)/%.o,$(1))
LIBRARY_OBJECTS := $(call objects,$(call sources_of,$(SONAME)))

.PHONY: all c package install uninstall clean help
all: c package ## build the C library, the programs and the Python package's libraries
c: $(addprefix $(BUILD)/,$(SONAME) libvecenv.so $(PROGRAMS)) ## the same, with no Python
package: $(addprefix $(PACKAGE_LIB)/,$(PRODUCTS) $(PACKAGE_HEADERS))

$(BUILD)/%.o: %.c Makefile products.mk
	@mkdir -p $(@D)
	$(COMPILE) -c $< -o $@

$(BUILD)/python/%.o: python/%.c Makefile products.mk
	@scripts/system-packages --for $(PYTHON) python3-dev
	@mkdir -p $(@D)
	$(COMPILE) $(BRIDGE_CODE) -isystem $(PYTHON_INCLUDE) -isystem $(NUMPY_INCLUDE) -c $< -o $@

$(foreach name,$(PRODUCTS),$(eval $(BUILD)/$(name): $(call objects,$(call sources_of,$(name)))))
$(BUILD)/$(SONAME): runtime/libvecenv.map
$(BUILD)/$(BRIDGE): $(BUILD)/$(SONAME)
$(addprefix $(BUILD)/,$(PRODUCTS)):
	$(LINK) $(filter %.o,$^) $($(@F).flags) $(LIBC) -o $@

$(BUILD)/libvecenv.so: $(BUILD)/$(SONAME)
	ln -sf $(SONAME) $@

$(PACKAGE_LIB)/include/%: include/%
	install -D -m 644 $< $@

$(PACKAGE_LIB)/%: $(BUILD)/%
	install -D $< $@

PUBLIC_HEADERS := $(addprefix include/vecenv/,vecenv.h device.h value.h plugin.h)

install: c ## install headers, library, programs and vecenv.pc under PREFIX
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/include/vecenv $(PUBLIC_HEADERS)
	install -D -t $(DESTDIR)$(PREFIX)/lib $(BUILD)/$(SONAME)
	ln -sf $(SONAME) $(DESTDIR)$(PREFIX)/lib/libvecenv.so
	install -D -t $(DESTDIR)$(PREFIX)/bin $(addprefix $(BUILD)/,$(PROGRAMS))
	install -d $(DESTDIR)$(PREFIX)/lib/pkgconfig
	sed 's|@PREFIX@|$(abspath $(PREFIX))|; s|@VERSION@|$(VERSION)|' runtime/vecenv.pc.in \
		> $(DESTDIR)$(PREFIX)/lib/pkgconfig/vecenv.pc

uninstall: ## remove what install installed
	rm -f $(addprefix $(DESTDIR)$(PREFIX)/,$(PUBLIC_HEADERS) $(PROGRAMS:%=bin/%) lib/$(SONAME) \
		lib/libvecenv.so lib/pkgconfig/vecenv.pc)

clean: ## remove all that was built, but not the virtual environment
	rm -rf build $(PACKAGE_LIB)

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' $(filter-out %.d,$(MAKEFILE_LIST)) | expand -t 18

-include tests/tests.mk
-include docs/docs.mk
-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)
