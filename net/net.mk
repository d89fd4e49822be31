# vecenv-server and vecenv-gateway, the only code that links to libzmq. Without it, they are left out.

NET_LIBRARIES := -lzmq -lsodium
HAS_NET := $(shell printf '\043include <zmq.h>\n\043include <sodium.h>\n' | \
	$(CC) $(CPPFLAGS) -E -x c - >/dev/null 2>&1 && echo yes)
NET_PROGRAMS := $(if $(HAS_NET),vecenv-server vecenv-gateway)

$(BUILD)/vecenv-server: $(call objects,$(call sources,net/server net/wire)) $(LIBRARY_OBJECTS)
	$(LINK) $^ $(LIBC) $(NET_LIBRARIES) -lm -o $@

$(BUILD)/vecenv-gateway: $(call objects,$(call sources,net/gateway net/wire)) $(LIBRARY_OBJECTS)
	$(LINK) $^ $(LIBC) $(NET_LIBRARIES) -o $@

c: $(addprefix $(BUILD)/,$(NET_PROGRAMS))
package: $(addprefix $(PACKAGE_LIB)/,$(NET_PROGRAMS))

ifndef HAS_NET
.PHONY: no-net
c package: no-net
no-net:
	@echo "Leaving out vecenv-server and remote pools, which need libzmq3-dev and libsodium-dev." >&2
endif
