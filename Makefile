# The only description of the C build; the wheel's build calls it too. `make help` lists targets.

VERSION := $(shell sed -n 's/^\#define VECENV_VERSION "\(.*\)"/\1/p' include/vecenv/vecenv.h)
SONAME := libvecenv.so.0

PREFIX ?= /usr/local
BUILD ?= build/release
PYTHON ?= python3
VENV ?= .venv
PACKAGE_LIB ?= python/vecenv/_lib
CFLAGS ?= -O3 -g

# Messages are cut to fit on purpose.
WARNINGS := -Wall -Wextra -Wshadow -Wconversion -Wstrict-prototypes -Wvla $(WERROR) \
	$(if $(findstring clang,$(shell $(CC) --version)),,-Wno-format-truncation)
# No fused multiply-add, so that a native env gives the same numbers on every machine.
LANGUAGE := -std=c11 -D_GNU_SOURCE -I. -Iinclude -ffp-contract=off
COMPILE = $(CC) $(LANGUAGE) $(WARNINGS) -fPIC -fno-semantic-interposition -pthread -MMD -MP \
	$(SANITIZE) $(CPPFLAGS) $(CFLAGS)
LINK = $(CC) -pthread $(SANITIZE) $(CFLAGS) $(LDFLAGS)
# Parts of libc, which were separate libraries before glibc 2.34.
LIBC := -Wl,--as-needed -ldl -lrt
PROGRAM_EXPORTS := -Wl,--dynamic-list=runtime/native/worker.exports
PYTHON_INCLUDE = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')
# NumPy 2's headers give a build that runs under NumPy 1 as well.
NUMPY_INCLUDE ?= $(or $(shell $(firstword $(wildcard $(VENV)/bin/python) $(PYTHON)) \
	-c 'import numpy; print(numpy.get_include())'), \
	$(error The Python package needs NumPy's headers: run `make venv`, or `make c` for no Python))

# The C sources under these folders. One that is missing or empty is an error.
sources = $(foreach folder,$(1),$(or $(sort $(shell find $(folder) -name '*.c')), \
	$(error $(folder) has no C sources)))
PROGRAM_SOURCES := $(call sources,runtime/native envs)
LIBRARY_SOURCES := $(call sources,ipc $(addprefix runtime/,os protocol supervisor worker cuda \
	monitor learner))
BRIDGE_SOURCES := $(call sources,python/bridge)
objects = $(patsubst %.c,$(BUILD)/%.o,$(1))
LIBRARY_OBJECTS := $(call objects,$(LIBRARY_SOURCES))
PROGRAM_OBJECTS := $(call objects,$(PROGRAM_SOURCES))

.PHONY: all c package install uninstall clean help
all: c package ## build the C library, the programs and the Python package's libraries
c: $(BUILD)/$(SONAME) $(BUILD)/libvecenv.so $(BUILD)/vecenv-worker ## the same, with no Python
package: $(addprefix $(PACKAGE_LIB)/,$(SONAME) libvecenv-bridge.so vecenv-worker \
	include/vecenv/plugin.h include/vecenv/value.h)

$(BUILD)/%.o: %.c Makefile
	@mkdir -p $(@D)
	$(COMPILE) -c $< -o $@

$(BUILD)/python/%.o: python/%.c Makefile
	@scripts/system-packages --for $(PYTHON) python3-dev
	@mkdir -p $(@D)
	$(COMPILE) -fvisibility=hidden -isystem $(PYTHON_INCLUDE) -isystem $(NUMPY_INCLUDE) -c $< -o $@

$(BUILD)/$(SONAME): $(LIBRARY_OBJECTS) runtime/libvecenv.map
	$(LINK) -shared -Wl,-soname,$(SONAME),--version-script=runtime/libvecenv.map \
		$(LIBRARY_OBJECTS) $(LIBC) -o $@

$(BUILD)/libvecenv.so: $(BUILD)/$(SONAME)
	ln -sf $(SONAME) $@

$(BUILD)/vecenv-worker: $(PROGRAM_OBJECTS) $(LIBRARY_OBJECTS)
	$(LINK) $(PROGRAM_EXPORTS) $^ $(LIBC) -lm -o $@

# An RPATH, not a RUNPATH: the package must find its own library before one in LD_LIBRARY_PATH.
$(BUILD)/libvecenv-bridge.so: $(call objects,$(BRIDGE_SOURCES)) $(BUILD)/$(SONAME)
	$(LINK) -shared -Wl,--disable-new-dtags,-rpath,'$$ORIGIN' $^ -lm -o $@

$(PACKAGE_LIB)/include/%: include/%
	install -D -m 644 $< $@

$(PACKAGE_LIB)/%: $(BUILD)/%
	install -D $< $@

include net/net.mk

PUBLIC_HEADERS := $(addprefix include/vecenv/,vecenv.h device.h value.h plugin.h)

install: c ## install headers, library, programs and vecenv.pc under PREFIX
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/include/vecenv $(PUBLIC_HEADERS)
	install -D -t $(DESTDIR)$(PREFIX)/lib $(BUILD)/$(SONAME)
	ln -sf $(SONAME) $(DESTDIR)$(PREFIX)/lib/libvecenv.so
	install -D -t $(DESTDIR)$(PREFIX)/bin $(addprefix $(BUILD)/,vecenv-worker $(NET_PROGRAMS))
	install -d $(DESTDIR)$(PREFIX)/lib/pkgconfig
	sed 's|@PREFIX@|$(abspath $(PREFIX))|; s|@VERSION@|$(VERSION)|' runtime/vecenv.pc.in \
		> $(DESTDIR)$(PREFIX)/lib/pkgconfig/vecenv.pc

uninstall: ## remove what install installed
	rm -f $(addprefix $(DESTDIR)$(PREFIX)/,$(PUBLIC_HEADERS) bin/vecenv-worker lib/$(SONAME) \
		bin/vecenv-server bin/vecenv-gateway lib/libvecenv.so lib/pkgconfig/vecenv.pc)

clean: ## remove all that was built, but not the virtual environment
	rm -rf build python/vecenv/_lib

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' $(filter-out %.d,$(MAKEFILE_LIST)) | expand -t 18

-include tests/tests.mk
-include docs/docs.mk
-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)
